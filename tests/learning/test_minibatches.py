import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from harness.config import Training
from harness.learning.minibatches import TrainBatch
from harness.sampling.rollout import REWARDS, Rollout


def numbered(count, seq_lens=None):
    states = [np.arange(len(seq_lens))] if seq_lens else []
    return Rollout({REWARDS: np.arange(count)}, {}, seq_lens and np.array(seq_lens), states)


def test_minibatches_have_one_shape_and_near_equal_numbers_of_real_rows():
    batch = TrainBatch.of(numbered(10))
    indices, weights = batch.minibatches(
        Training(num_minibatches=None, minibatch_size=4, num_epochs=2), np.random.default_rng(0)
    )
    assert indices.shape == weights.shape == (6, 4)
    assert weights.sum(axis=1).tolist() == [4, 3, 3] * 2
    assert indices[:3].tolist() != indices[3:].tolist()


def test_without_shuffling_every_epoch_has_the_same_minibatches():
    training = Training(
        num_minibatches=None, minibatch_size=4, num_epochs=2, shuffle_batch_per_epoch=False
    )
    indices, _ = TrainBatch.of(numbered(10)).minibatches(training, np.random.default_rng(0))
    assert indices[:3].tolist() == indices[3:].tolist()


def test_a_sequence_is_padded_with_its_last_row():
    batch = TrainBatch.of(numbered(6, [3, 1, 2]))
    assert batch.columns[REWARDS].tolist() == [[0, 1, 2], [3, 3, 3], [4, 5, 5]]
    assert batch.mask.tolist() == [[1, 1, 1], [1, 0, 0], [1, 1, 0]]


@given(st.lists(st.integers(1, 5), min_size=1, max_size=12), st.booleans(), st.integers(1, 40))
def test_each_epoch_and_each_split_has_each_row_once(lengths, is_recurrent, size):
    rows = list(range(sum(lengths)))
    batch = TrainBatch.of(numbered(len(rows), lengths if is_recurrent else None))
    training = Training(num_minibatches=None, minibatch_size=size, num_epochs=2)
    indices, weights = batch.minibatches(training, np.random.default_rng(0))
    for epoch, counted in zip(np.split(indices, 2), np.split(weights, 2), strict=True):
        assert sorted(batch.columns[REWARDS][epoch][counted == 1]) == rows
    assert weights.reshape(len(weights), -1).any(axis=1).all()
    assert is_recurrent or indices.shape[1] <= size
    assert [row for part in batch.split(size) for row in part.columns[REWARDS][part.mask]] == rows
