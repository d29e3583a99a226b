"""The line that follows "trial_000 is" while an iteration takes long."""

import pytest

from harness.runners.activity_channel import summarise


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ({}, ""),
        ({0: "learning"}, "learning"),
        ({1: "sampling", 0: "learning"}, "learning; runner 1 is sampling"),
        ({2: "sampling"}, "running; runner 2 is sampling"),
    ],
)
def test_the_line_starts_with_the_trial_even_if_only_a_runner_is_busy(lines, expected):
    assert summarise(lines) == expected
