import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, Tuple
from scipy import special, stats

from harness.errors import TrialError
from harness.models.actor import ActionSampler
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


def test_the_log_standard_deviation_is_clamped():
    sampler = ActionSampler(ActionCodec(Box(-1, 1, (2,))), np.random.default_rng(0))
    actions, logp, _ = sampler(np.array([[0, 0, 200, -200]], np.float32), True)
    assert logp == pytest.approx(
        stats.norm.logpdf(actions[0], 0, np.exp([20, -20])).sum(), abs=1e-4
    )
