"""GAE and V-trace against the sums in their papers, one trajectory at a time."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.learning.advantages import (
    Discount,
    Discounts,
    Steps,
    gae,
    returns_so_far,
    vtrace,
    with_advantages,
)
from harness.learning.learner import NEXT_VALUES
from harness.sampling import rollout as c
from tests.support import experiment

numbers = st.floats(-3, 3)
# Each has steps of (reward, value, log of the importance ratio), then the value to bootstrap from.
trajectories = st.lists(
    st.tuples(st.lists(st.tuples(numbers, numbers, numbers), min_size=1, max_size=9), numbers),
    min_size=1,
    max_size=4,
)


def arrays(steps, bootstrap):
    rewards, values, log_rhos = np.array(steps).T
    ends = np.arange(len(steps)) == len(steps) - 1
    return rewards, values, np.append(values[1:], bootstrap), ends, log_rhos


def end_to_end(trajectories):
    return map(np.concatenate, zip(*(arrays(*each) for each in trajectories), strict=True))


@given(trajectories, st.floats(0, 1), st.floats(0, 1))
def test_gae(trajectories, gamma, lambda_):
    expected = []
    for each in trajectories:
        rewards, values, next_values, *_ = arrays(*each)
        deltas = rewards + gamma * next_values - values
        for t in range(len(deltas)):
            expected.append(sum((gamma * lambda_) ** k * d for k, d in enumerate(deltas[t:])))
    *steps, _ = end_to_end(trajectories)
    advantages, targets = gae(*steps, gamma=gamma, lambda_=lambda_)
    np.testing.assert_allclose([advantages, targets - steps[1]], [expected] * 2, atol=1e-9)


@given(trajectories, st.floats(0, 1), st.floats(0.1, 5), st.floats(0.1, 5))
def test_vtrace(trajectories, gamma, clip_rho, clip_pg_rho):
    expected_targets, expected_advantages = [], []
    for steps, bootstrap in trajectories:
        rewards, values, next_values, _, log_rhos = arrays(steps, bootstrap)
        rhos = np.exp(log_rhos)
        deltas = np.minimum(rhos, clip_rho) * (rewards + gamma * next_values - values)
        targets = [
            values[s]
            + sum(
                np.prod(gamma * np.minimum(rhos[s:t], 1)) * deltas[t] for t in range(s, len(steps))
            )
            for s in range(len(steps))
        ]
        returns = rewards + gamma * np.append(targets[1:], bootstrap)
        expected_targets += targets
        expected_advantages += list(np.minimum(rhos, clip_pg_rho) * (returns - values))
    *steps, log_rhos = end_to_end(trajectories)
    found = vtrace(
        *steps, log_rhos=log_rhos, gamma=gamma, clip_rho=clip_rho, clip_pg_rho=clip_pg_rho
    )
    np.testing.assert_allclose(found, [expected_advantages, expected_targets], atol=1e-9)


@given(trajectories, st.floats(0, 1))
def test_a_late_reward_reaches_as_far_back_in_an_earlier_policys_rows(trajectories, gamma):
    rewards, values, next_values, ends, log_rhos = end_to_end(trajectories)
    columns = {c.REWARDS: rewards, c.LOGP: -log_rhos, c.TERMINATED: ends & False, c.TRUNCATED: ends}
    rollout, evaluated = c.Rollout(columns, {}), {c.VALUES: values, NEXT_VALUES: next_values}
    training, discount = experiment().settings_of(None).training, Discount(gamma, 0.98)
    newest, earlier = (
        with_advantages(rollout, each, "PPO", training, Discounts(discount, discount)).columns
        for each in (evaluated, evaluated | {c.TARGET_LOGP: 0 * log_rhos})
    )
    weights = np.minimum(np.exp(log_rhos), 2)
    np.testing.assert_allclose(earlier[c.VALUE_TARGETS], newest[c.VALUE_TARGETS])
    np.testing.assert_allclose(earlier[c.ADVANTAGES], weights * newest[c.ADVANTAGES], atol=1e-5)


def test_ppo_weights_an_earlier_policys_rows_by_their_importance():
    ended, logp = np.ones(4, bool), np.log([0.5, 0.5, 0.1, 0.5])
    columns = {c.REWARDS: np.array([1.0, -1, 1, -1]), c.LOGP: logp}
    rollout = c.Rollout(columns | {c.TERMINATED: ended, c.TRUNCATED: ~ended}, {})
    evaluated = {c.VALUES: np.zeros(4), NEXT_VALUES: np.zeros(4)}
    evaluated[c.TARGET_LOGP] = np.log([0.5, 0.25, 0.9, 0.75])
    training, discounts = experiment().settings_of(None).training, Discounts(*[Discount(1, 1)] * 2)
    found = with_advantages(rollout, evaluated, "PPO", training, discounts)
    assert found.columns[c.ADVANTAGES] == pytest.approx([1, -0.5, 2, -1.5])


def test_an_importance_ratio_that_overflows_is_clipped():
    *steps, log_rhos = arrays([(1, 0, 1e4), (1, 0, -1e9)], 0)
    advantages, targets = vtrace(*steps, log_rhos=log_rhos, gamma=0.5, clip_rho=2, clip_pg_rho=3)
    assert (*advantages, *targets) == pytest.approx((3, 0, 2, 0))


def test_the_returns_that_scale_rewards_start_afresh_with_each_trajectory():
    rewards, ends = np.array([1, 2, 4, 8, 16.0]), np.array([0, 0, 1, 0, 1], bool)
    rollout = c.Rollout({c.REWARDS: rewards, c.TERMINATED: ends, c.TRUNCATED: ends & False}, {})
    assert returns_so_far(rollout, 0.5).tolist() == [1, 2.5, 5.25, 8, 20]


@given(trajectories, st.floats(0, 1), st.floats(0, 1))
def test_vtrace_of_the_policys_own_rows_is_gae(trajectories, gamma, lambda_):
    *steps, log_rhos = end_to_end(trajectories)
    found = vtrace(*steps, gamma, lambda_, log_rhos=0 * log_rhos, clip_rho=1, clip_pg_rho=1)
    np.testing.assert_allclose(found, gae(*steps, gamma, lambda_), atol=1e-9)


def test_the_values_of_a_shorter_horizon_are_fitted_to_those_of_the_longer():
    """Each trajectory has a wage, so a state is worth that over 1 - gamma."""
    wages, ends = np.repeat([1.0, 3, 7], 5), np.arange(15) % 5 == 4
    steps = Steps(wages, 100 * wages, 100 * wages, ends)
    shorter = steps.for_shorter(Discount(0.8, 0.5), np.zeros(15, bool))
    np.testing.assert_allclose([shorter.values, shorter.next_values], [5 * wages] * 2)
