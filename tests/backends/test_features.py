"""Action masks, the central critic, attention over lists, and fixed opponents."""

import numpy as np
import pytest

from harness import evaluate
from harness.errors import TrialError
from harness.learning.losses import Coefficients
from harness.runners.worker import Evaluation
from harness.runs import checkpoint
from harness.sampling import rollout as c
from harness.spaces.masks import MASK
from tests.backends.support import (
    LSTM,
    add_advantages,
    attentive,
    only_on,
    sample,
    scrambled,
    settings,
    train_until,
    updated,
    values_of,
)
from tests.support import case


@pytest.mark.parametrize(
    ("algorithm", "model", "args"),
    [
        ("PPO", {}, {"where": "observation", "parts": 1}),
        ("PPO", LSTM, {}),
        ("APPO", {}, {}),
        ("APPO", LSTM, {"parts": 1}),
    ],
    ids=["PPO-discrete", "PPO-lstm", "APPO", "APPO-lstm-discrete"],
)
def test_masks_hold_in_sampling_and_in_the_loss(build, algorithm, model, args):
    config = settings("teamwork.py:Locked", algorithm, args, model, use_kl_loss=True, gamma=0.0)
    trainer = build(config, envs_per_runner=4)
    # With no step taken, the loss must see the actor's distribution: three even options a part.
    rollout = add_advantages(trainer, "shared", sample(trainer)["shared"])
    stats = updated(trainer.learners["shared"], "shared", rollout, Coefficients(0, 0, 1))
    assert stats["entropy"] == pytest.approx(args.get("parts", 2) * np.log(3), abs=0.01)
    assert stats["kl"] == pytest.approx(0, abs=1e-4)
    train_until(trainer, 28)


def test_a_custom_model_is_masked_too(build, framework):
    custom = {"custom": case("old_style_model.py:Normalised")}
    if framework == "torch":
        custom = {"custom": case("torch_code.py:Plain"), "custom_model_config": {"width": 4}}
    trainer = build(settings("teamwork.py:Locked", "APPO", {}, custom, lr=0.0))
    assert trainer.step().row()["policies"]["shared"]["entropy"] <= 2 * np.log(3) + 1e-3


@pytest.mark.parametrize(
    ("told", "algorithm", "model"),
    [(False, "PPO", {}), (True, "PPO", {}), (False, "APPO", LSTM | {"vf_share_layers": False})],
    ids=["state", "pooled", "state-APPO-lstm"],
)
def test_a_central_critic_explains_what_only_the_state_shows(build, told, algorithm, model):
    def explained(critic):
        config = settings("teamwork.py:Weather", algorithm, {"told": told}, model, lr=0.02)
        config["model"]["critic"], config["env"]["normalize"] = critic, True
        trainer = build(config, envs_per_runner=4)
        return [trainer.step().row() for _ in range(8)][-1]["policies"]["shared"][
            "vf_explained_var"
        ]

    assert explained("central") > 0.9
    # One agent in four is told.
    assert explained("own") < 0.35


def test_the_actor_does_not_see_the_state(build):
    config = settings("teamwork.py:Weather", model={"critic": "central"})
    rows = sample(scrambled(build(config)))["shared"].columns
    assert np.ptp(rows[c.LOGITS], axis=0).max() < 1e-6
    assert set(rows["critic_view"].ravel()) == {99, 101}


@pytest.mark.parametrize("others", [{}, {"rnn": "lstm", "lstm_cell_size": 4}], ids=["", "lstm"])
def test_attention_is_blind_to_padding_and_follows_a_reordering(build, framework, others):
    trainer = scrambled(build(attentive(**others)))
    model = trainer.runners.local_worker.models["shared"]
    model.set_weights(trainer.learners["shared"].get_weights("shared"))
    actor, codec = (
        model.make_actor(np.random.default_rng(0)),
        trainer.spec.layout.policies["shared"],
    )
    items, order = np.random.default_rng(0).uniform(-1, 1, (6, 2)), [2, 0, 3, 1]
    lists = [items[:4], items[order], items[:4], [], items]
    rows = codec.observations.encode([{"own": [0.3], "others": list(x)} for x in lists], str)
    rows[2, :18].reshape(6, 3)[4:, 1:] = 55
    state = [np.repeat(part[None], 5, axis=0) for part in actor.initial_state]
    output = actor.act(rows, state, False, {})
    alone = actor.act(rows[:1], [part[:1] for part in state], False, {})
    first, reordered, junk, empty, full = output.logits
    values = values_of(trainer, "shared", {c.OBS: rows}, state)

    # The logits are those of `other`, of nobody, and of the six places.
    np.testing.assert_allclose(reordered[:4], first[:4], atol=1e-5)
    np.testing.assert_allclose(reordered[4:8], first[4:8][order], atol=1e-5)
    np.testing.assert_allclose([junk, alone.logits[0]], [first, first], atol=1e-5)
    np.testing.assert_allclose(values[1:3], values[0], atol=1e-5)
    assert np.ptp(first[4:8]) > 0.01 and abs(values[4] - values[0]) > 1e-3
    assert np.isfinite(empty).all() and full[8:].all()


@pytest.mark.parametrize("algorithm", ["PPO", "APPO"])
def test_attention_learns_to_point(build, algorithm):
    # Chance earns 4 / 7.
    train_until(build(attentive() | {"algorithm": algorithm}, envs_per_runner=4), 3.2)


@pytest.mark.parametrize("sampler", ["columnar", "rllib"])
def test_a_learner_trains_against_a_function(build, framework, sampler):
    config = settings("teamwork.py:Duel")
    config["policies"] = {
        "a": {"agents": "a_*"},
        "b": {"agents": "b_*", "fixed": case("teamwork.py:echo")},
    }
    trainer = build(config, sampler=sampler, envs_per_runner=6)
    result = train_until(trainer, 10.9) if sampler == "columnar" else trainer.step().row()
    assert result["policies"]["b"] == {"return_mean": 10}
    assert result["score"] == pytest.approx(result["return_mean"] - 10)
    assert list(trainer.snapshot().policies) == ["a"]


def test_no_move_of_tic_tac_toe_is_illegal(build):
    config = settings("", train_batch_size=10_000, minibatch_size=None)
    config["env"] = {"source": "pettingzoo.classic.tictactoe_v3"}
    config["policies"] = {
        "x": {"agents": "player_1"},
        "o": {"agents": "player_2", "fixed": "random"},
    }
    trainer = build(config, envs_per_runner=8)
    result = trainer.runners.local_worker.sample(10_000, trainer.policy_weights())
    rows = result.rollouts["x"].columns
    assert rows[MASK][np.arange(len(rows[MASK])), rows[c.ACTIONS][:, 0]].all()
    # An illegal move costs its maker 1 and pays the other nothing.
    assert {episode.total for episode in result.episode_stats.episodes} == {0}
    assert min(episode.length for episode in result.episode_stats.episodes) == 5


def test_the_features_survive_a_checkpoint(build, tmp_path):
    config = settings("teamwork.py:Weather", model={"critic": "central"})
    config["env"]["normalize"] = True
    pointing = attentive(critic="central") | {"algorithm": "APPO"}
    for each in (pointing, config):
        trainer, other = build(each), build(each, seed=1)
        trainer.step()
        checkpoint.write(trainer.snapshot(), tmp_path)
        other.load_snapshot(stored := checkpoint.read(tmp_path))
        np.testing.assert_equal(vars(other.snapshot()), vars(trainer.snapshot()))
        assert other.step().row()["env_steps"] == 240
    assert stored.policies["_state"]["normalizer"]["mean"] == pytest.approx(100, abs=0.5)


@pytest.mark.parametrize("sampler", ["columnar", "rllib"])
def test_a_mask_that_comes_within_a_batch_is_applied(build, framework, sampler):
    trainer = build(settings("teamwork.py:LateMask"), sampler=sampler)
    columns = sample(trainer, 120)["shared"].columns
    is_masked = ~columns["action_mask"].all(axis=1)
    assert 0.3 < is_masked.mean() < 0.5 and (columns["actions"][is_masked] == [0, 1]).all()


@pytest.mark.parametrize("sampler", ["columnar", "rllib"])
def test_a_module_that_chooses_a_masked_action_is_refused(build, framework, sampler):
    only_on(framework, "torch")
    model = {"custom": case("torch_code.py:Wilful"), "custom_model_config": {"width": 4}}
    trainer = build(
        settings("teamwork.py:LateMask", args={"after": 0}, model=model), sampler=sampler
    )
    with pytest.raises(TrialError, match="chose an action that the action mask forbids"):
        trainer.step()


def test_a_frozen_opponent_samples_in_evaluation_and_training_is_undisturbed(build, save):
    config = settings("teamwork.py:Guess")
    config["policies"] = {"a": {"agents": "a_*"}, "b": {"agents": "b_*", "trainable": False}}
    trainer, twin = build(config), build(config)
    # Greedy against greedy would win always or never.
    wins = [
        each.returns["a"]
        for each in trainer.runners.evaluate(Evaluation(90), trainer.policy_weights())
    ]
    assert 15 < sum(wins) < 45
    again = trainer.runners.evaluate(Evaluation(90), trainer.policy_weights())
    assert [each.returns["a"] for each in again] == wins
    np.testing.assert_equal(sample(trainer)["b"].columns, sample(twin)["b"].columns)
    assert 15 < sum(evaluate(save(trainer), episodes=90)["policies"]["a"]["returns"]) < 45
