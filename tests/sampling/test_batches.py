import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, Tuple
from scipy import special, stats

from harness.algorithms import minibatches as batches
from harness.config import Training
from harness.errors import TrialError
from harness.sampling import rollout as c
from harness.sampling.actor import ActionSampler
from harness.spaces.actions import ActionCodec

CODEC = ActionCodec(Tuple([Discrete(2), Box(-1, 1, (1,)), Discrete(3)]))
LOGITS = np.array([0.3, -0.2, 1.0, -1.0, 0.5, 0.7, -0.4], np.float32)


def test_actions_follow_their_distribution_and_carry_its_log_probability():
    actions, logp, _ = ActionSampler(CODEC, np.random.default_rng(0))(
        np.tile(LOGITS, (20_000, 1)), True
    )
    first, second, real = actions[:, 0].astype(int), actions[:, 1].astype(int), actions[:, 2]
    odds = special.softmax(LOGITS[:2]), special.softmax(LOGITS[2:5])
    np.testing.assert_allclose(np.bincount(first) / 20_000, odds[0], atol=0.01)
    np.testing.assert_allclose(np.bincount(second) / 20_000, odds[1], atol=0.01)
    assert (real.mean(), real.std()) == pytest.approx((0.7, np.exp(-0.4)), abs=0.02)
    expected = np.log(odds[0][first] * odds[1][second]) + stats.norm.logpdf(real, 0.7, np.exp(-0.4))
    np.testing.assert_allclose(logp, expected, atol=1e-4)


def test_without_exploration_the_likeliest_action_is_taken():
    actions, _, _ = ActionSampler(CODEC, np.random.default_rng(0))(LOGITS[None], False)
    assert actions[0].tolist() == pytest.approx([0, 0, 0.7])


@pytest.mark.parametrize(
    ("logits", "word"), [(LOGITS[:5], "needs 7 numbers"), (LOGITS * np.nan, "NaN")]
)
def test_a_models_bad_output_is_named(logits, word):
    with pytest.raises(TrialError, match=word):
        ActionSampler(CODEC, np.random.default_rng(0))(logits[None], True)


def columns(count, ends, lengths=None):
    rows = {
        c.REWARDS: np.arange(count, dtype=np.float32),
        c.ADVANTAGES: np.arange(count, dtype=np.float32),
        c.NEXT_VALUES: np.full(count, 1000, np.float32),
        c.ENDS: np.isin(np.arange(count), ends),
    }
    return c.Columns(rows, lengths and np.array(lengths))


def test_each_epoch_uses_each_row_once_in_even_minibatches():
    batch = batches.for_ppo(columns(10, [9]))
    steps = batch.minibatches(Training(minibatch_size=4, num_epochs=2), np.random.default_rng(0))
    assert [len(step) for step in steps] == [4, 3, 3] * 2
    first, second = np.concatenate(steps[:3]), np.concatenate(steps[3:])
    assert sorted(first) == sorted(second) == list(range(10))
    assert first.tolist() != second.tolist()
    assert (batch.arrays[c.ADVANTAGES].mean(), batch.arrays[c.ADVANTAGES].std()) == pytest.approx(
        (0, 1), abs=1e-6
    )


def test_appo_sequences_end_on_their_own_bootstrap():
    batch = batches.for_appo(columns(6, [3, 5], [3, 1, 2]), gamma=0.5)
    assert batch.arrays[c.REWARDS].tolist() == [[0, 1, 502], [503] * 3, [4, 505, 505]]
    assert batch.arrays[c.TERMINATED].tolist() == [[0, 0, 1], [1, 1, 1], [0, 1, 1]]


def test_appo_stretches_end_on_their_own_bootstrap():
    rewards = batches.for_appo(columns(60, [19, 59]), gamma=0.5).arrays[c.REWARDS]
    assert (rewards % 500).ravel().tolist() == [*range(60), *range(40)]
    assert np.flatnonzero(rewards >= 500).tolist() == [19, 49, 59, 79, 99]
