import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from harness.estimates import Estimate, interval_over_seeds, verdict
from harness.reporting.ranking import probability_of_improvement
from harness.runs.score import interquartile_mean

SCORES = st.lists(st.integers(-5, 5), min_size=1, max_size=12)


def test_the_interquartile_mean_drops_a_quarter_at_each_end():
    assert interquartile_mean([100, 1, 2, 3, 4, 5, 6, -50]) == (2 + 3 + 4 + 5) / 4
    assert interquartile_mean([1, 2, 9]) == 4


@given(SCORES, SCORES)
def test_intervals_are_students_and_welchs(ours, theirs):
    if min(len(set(ours)), len(set(theirs))) < 2:
        assert (Estimate.of(ours).interval() is None) == (len(set(ours)) < 2 and len(ours) < 6)
        return
    assert Estimate.of(ours).interval() == pytest.approx(
        stats.ttest_1samp(ours, 0).confidence_interval()
    )
    assert Estimate.of(ours).minus(Estimate.of(theirs)).interval() == pytest.approx(
        stats.ttest_ind(ours, theirs, equal_var=len(ours) == len(theirs)).confidence_interval()
    )


@pytest.mark.parametrize("seeds", [3, 5, 10])
@pytest.mark.parametrize(
    ("of_seeds", "of_episodes", "of_both"), [(1, 0, 0), (1, 1, 1), (0.1, 3, 0.3), (0, 0, 1)]
)
def test_the_interval_over_seeds_covers_the_truth(seeds, of_seeds, of_episodes, of_both):
    """The three are the spreads from a seed, from an episode that all play, and from the pair."""
    rng, covered = np.random.default_rng(0), []
    for _ in range(1500):
        scores = rng.normal(0, of_seeds, (seeds, 1)) + rng.normal(0, of_episodes, 20)
        scores += rng.normal(0, of_both, (seeds, 20))
        each = map(Estimate, scores.mean(1), stats.sem(scores, 1), [20] * seeds)
        low, high = interval_over_seeds(list(each))
        covered.append(low <= 0 <= high)
    assert np.mean(covered) >= 0.93


@pytest.mark.parametrize("seeds", [3, 5, 10])
def test_two_arms_that_are_the_same_are_seldom_told_apart(seeds):
    arms = np.random.default_rng(0).normal(size=(1500, 2, seeds)).tolist()
    said = [verdict(Estimate.of(a).minus(Estimate.of(b)).interval()) for a, b in arms]
    assert said.count("can't tell") / len(said) >= 0.93


def test_a_verdict_follows_the_mode_and_needs_more_than_a_few_equal_differences():
    assert [Estimate.of([1, 2, 3, 2]).verdict(sign) for sign in (1, -1)] == ["better", "worse"]
    assert Estimate.of([1, -2, 3]).verdict() == Estimate.of([0] * 50).verdict() == "can't tell"
    assert [Estimate.of([-1] * n).verdict() for n in (1, 5, 6)] == ["can't tell"] * 2 + ["worse"]


@given(SCORES, SCORES)
def test_the_statistics_agree_with_scipy(ours, theirs):
    assert interquartile_mean(ours) == pytest.approx(stats.trim_mean(ours, 0.25))
    probability, (low, high) = probability_of_improvement(ours, theirs)
    wins = stats.mannwhitneyu(ours, theirs, method="exact").statistic
    assert probability == pytest.approx(wins / len(ours) / len(theirs))
    assert low <= probability <= high and low < high


@pytest.mark.parametrize("seeds", [5, 10])
@pytest.mark.parametrize("gap", [0, 1, 3])
def test_the_probabilitys_interval_covers_the_truth(gap, seeds):
    rng, truth = np.random.default_rng(0), stats.norm.cdf(gap / 2**0.5)
    intervals = [
        probability_of_improvement(rng.normal(gap, 1, seeds), rng.normal(0, 1, seeds))[1]
        for _ in range(1000)
    ]
    assert np.mean([low <= truth <= high for low, high in intervals]) > 0.93
