"""The settings `score`, `tags`, `notes` and `report`."""

import jsonschema
import pytest

from harness import ConfigError, config, schema
from harness.runs import task
from tests.support import write

BASE = {"env": {"source": "airnet"}}


def load(folder, overrides=(), **settings):
    return config.load(write(folder, BASE | settings), overrides).experiment


@pytest.mark.parametrize(
    "settings",
    [
        {"score": "info/a/b", "tags": "one", "notes": "Why.", "report": {"play": False}},
        {"score": {"metric": "episode_len_mean", "mode": "min"}, "tags": [2026, "b"]},
        {"score": None, "tags": None, "notes": None},
    ],
)
def test_the_schema_and_the_loader_take_the_same_spellings(tmp_path, settings):
    jsonschema.validate(BASE | settings, schema())
    tags = settings["tags"]
    expected = [tags] if isinstance(tags, str) else list(map(str, tags or []))
    assert load(tmp_path, **settings).tags == expected


@pytest.mark.parametrize(
    ("base", "own", "expected"),
    [
        ("info/a", {"mode": "min"}, ("info/a", "min")),
        ({"metric": "info/a", "mode": "min"}, "info/b", ("info/b", "max")),
        ({"metric": "info/a", "mode": "min"}, None, (None, "max")),
    ],
)
def test_a_file_may_add_a_mode_or_replace_or_remove_the_score(tmp_path, base, own, expected):
    write(tmp_path, {"score": base}, "base.yaml")
    found = load(tmp_path, extends="base.yaml", score=own)
    assert (found.score_metric, found.score_mode) == expected


def test_an_override_may_add_a_mode(tmp_path):
    found = load(tmp_path, ["score.mode=min"], score="info/a").score
    assert (found.metric, found.mode) == ("info/a", "min")


@pytest.mark.parametrize(
    ("score", "others", "message"),
    [
        ("success", {}, "A number in the infos is info/success"),
        ("evaluation/success", {}, "is evaluation/info/success"),
        ("return_means", {}, "Did you mean return_mean?"),
        ("seconds/total", {}, "not a metric that a score can be"),
        ({"mode": "min"}, {}, "score.metric is missing"),
        ("evaluation/score", {}, "set evaluation.every"),
        ("evaluation/score", {"evaluation": {"every": 101}}, "stop.iterations is 100"),
        ("evaluation/policies/shared/kl", {"evaluation": {"every": 1}}, "only each policy's"),
        ("callbacks/x", {}, "there are no callbacks"),
        ("policies/other/kl", {}, "names none of the policies shared"),
        ("self_play/rating", {}, "there is no self_play"),
        ("common_score", {"self_play": {"latest": 1}}, "no other opponent"),
        ("self_play/opponents/bot/win_rate", {"self_play": True}, "NAME is random, pool"),
    ],
)
def test_a_score_that_cannot_be_measured_is_refused(tmp_path, score, others, message):
    with pytest.raises(ConfigError, match=r"experiment\.yaml:\d+: score") as raised:
        load(tmp_path, score=score, **others)
    assert message in str(raised.value)


@pytest.mark.parametrize("path", ["score", "score.mode", "tags", "notes", "report.play"])
def test_none_of_them_can_be_searched(tmp_path, path):
    with pytest.raises(ConfigError, match="cannot vary"):
        load(tmp_path, search={"space": {path: {"grid": ["min", "max"]}}})


def test_only_the_score_is_a_part_of_the_task(tmp_path):
    plain = task.describe(load(tmp_path))
    assert plain == {"env.source": "airnet", "env.action_mask": True}
    assert task.describe(load(tmp_path, tags="a", notes="b", report={"play": False})) == plain
    scored = task.describe(load(tmp_path, score="info/a"))
    assert scored == plain | {"score": {"metric": "info/a", "mode": "max"}}


def test_a_tag_that_yaml_reads_as_a_decimal_number_is_not_changed_silently(tmp_path):
    with pytest.raises(ConfigError, match="in quotes"):
        load(tmp_path, tags=["a", 1.10])
