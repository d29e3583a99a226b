from types import SimpleNamespace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from harness.config import Training
from harness.learning.batch import Batch
from harness.learning.onnx_learner import Cpu
from harness.sampling.rollout import Rollout


def numbered(count, seq_lens=None, first=0, truncated=()):
    """A row's observation is its number, and a final row's is half more than the row before."""
    obs, is_cut = first + np.arange(count, dtype="f")[:, None], np.isin(range(count), truncated)
    columns = {"obs": obs, "rewards": obs[:, 0], "truncateds": is_cut}
    states = [np.zeros((len(seq_lens), 1))] if seq_lens else []
    return Rollout(columns, {"obs": obs[is_cut] + 0.5}, seq_lens and np.array(seq_lens), states)


def batch_of(*rollouts):
    keys = ["h"] if any(each and each.states for each in rollouts) else []
    return Batch(rollouts, SimpleNamespace(spec=None, state_keys=keys, reads="obs".__eq__), Cpu())


def drawn(batch, policies=1, **settings):
    training = Training(**{"num_minibatches": None, "num_epochs": 2} | settings)
    return batch.minibatches(training, [np.random.default_rng(n) for n in range(policies)])


def test_minibatches_have_one_shape_and_near_equal_numbers_of_real_rows():
    steps = drawn(batch_of(numbered(10)), minibatch_size=4)
    assert steps.rows.shape == steps.shares.shape == (6, 1, 1, 4)
    assert (steps.shares > 0).sum(axis=(1, 2, 3)).tolist() == [4, 3, 3] * 2
    assert steps.rows[:3].tolist() != steps.rows[3:].tolist()


def test_without_shuffling_every_epoch_has_the_same_minibatches():
    steps = drawn(batch_of(numbered(10)), minibatch_size=4, shuffle_batch_per_epoch=False)
    assert steps.rows[:3].tolist() == steps.rows[3:].tolist()


def test_a_sequence_is_padded_with_its_last_row():
    steps = batch_of(numbered(6, [3, 1, 2])).every_row(None)
    assert steps.rows[0, 0].T.tolist() == [[0, 1, 2], [3, 3, 3], [4, 5, 5]]
    assert (steps.shares[0, 0].T > 0).tolist() == [[1, 1, 1], [1, 0, 0], [1, 1, 0]]


sequences = st.lists(st.tuples(st.integers(1, 5), st.booleans()), max_size=12)


@given(st.lists(sequences, min_size=1, max_size=3).filter(any), st.booleans(), st.integers(1, 40))
def test_each_policy_has_each_of_its_rows_once_in_an_epoch_and_in_the_values(each, recurs, size):
    rollouts = []
    for policy, own in enumerate(each):
        lengths = [length for length, _ in own]
        cut = [sum(lengths[: n + 1]) - 1 for n, (_, is_cut) in enumerate(own) if is_cut]
        rollout = own and numbered(sum(lengths), lengths if recurs else None, 100 * policy, cut)
        rollouts.append(rollout or None)
    batch = batch_of(*rollouts)
    obs, steps = batch.tables.columns["obs"], drawn(batch, len(each), minibatch_size=size)
    steps = steps.padded(steps.time_steps + 1, steps.width + 2)
    assert recurs or steps.width <= size + 2
    every = batch.every_row(size)
    for policy, (own, following) in enumerate(batch.by_policy(every, obs[every.rows])):
        rollout = rollouts[policy] or numbered(0)
        expected, is_cut = rollout.columns["obs"], rollout.columns["truncateds"]
        np.testing.assert_array_equal(own, expected)
        np.testing.assert_array_equal(following[is_cut], expected[is_cut] + 0.5)
        for rows, shares in zip(
            *(np.split(x[:, policy], 2) for x in (steps.rows, steps.shares)), strict=True
        ):
            assert sorted(obs[rows[shares > 0], 0]) == expected[:, 0].tolist()
            assert set(shares.sum(axis=(1, 2)).round(5)) <= {0, 1}
