import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from harness.reporting.seeds import (
    bootstrap_interval,
    interquartile_mean,
    probability_of_improvement,
)

SCORES = st.lists(st.integers(-5, 5), min_size=1, max_size=12)


def test_the_interquartile_mean_drops_a_quarter_at_each_end():
    assert interquartile_mean([100, 1, 2, 3, 4, 5, 6, -50]) == (2 + 3 + 4 + 5) / 4
    assert interquartile_mean([1, 2, 9]) == 4


def test_intervals_worked_by_hand():
    # Of the 27 resamples of three, one is all lowest. That is 3.7%, more than the tail's 2.5%.
    assert bootstrap_interval([1, 2, 9]) == (1, 9)
    # Of 256 resamples of 0, 0, 0, 8: 13 hold three 8s or more, which is 5.1%, and give 8.
    assert bootstrap_interval([0, 0, 0, 8]) == (0, 8)
    # With one 9 among five, the middle three average 3 if it is drawn twice (20.5%), 6 if three
    # times (5.1%), and 9 if more often (0.7%).
    assert bootstrap_interval([0, 0, 0, 0, 9]) == (0, 6)
    assert bootstrap_interval([1, 2]) is None


@given(SCORES, SCORES)
def test_the_statistics_agree_with_scipy(ours, theirs):
    assert interquartile_mean(ours) == pytest.approx(stats.trim_mean(ours, 0.25))
    probability, (low, high) = probability_of_improvement(ours, theirs)
    wins = stats.mannwhitneyu(ours, theirs, method="exact").statistic
    assert probability == pytest.approx(wins / len(ours) / len(theirs))
    assert low <= probability <= high and low < high


@pytest.mark.parametrize("gap", [0, 1, 3])
def test_the_probabilitys_interval_covers_the_truth_with_five_seeds(gap):
    rng, truth = np.random.default_rng(0), stats.norm.cdf(gap / 2**0.5)
    intervals = [
        probability_of_improvement(rng.normal(gap, 1, 5), rng.normal(0, 1, 5))[1]
        for _ in range(1000)
    ]
    assert np.mean([low <= truth <= high for low, high in intervals]) > 0.93
