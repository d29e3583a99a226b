"""Small experiments, and ways of looking into a trainer."""

import numpy as np
import pytest

from harness.learning.advantages import with_advantages
from harness.learning.horizon import Horizon
from harness.learning.learner import Update
from harness.sampling.rollout import Rollout
from tests.support import case, warned

QUICK = {"lr": 0.01, "train_batch_size": 120, "minibatch_size": 120, "num_epochs": 2, "gamma": 0.9}
LSTM = {
    "rnn": "lstm",
    "lstm_cell_size": 16,
    "lstm_use_prev_action": True,
    "lstm_use_prev_reward": True,
    "vf_share_layers": True,
}


def settings(source, algorithm="PPO", args=None, model=None, **training):
    return {
        "preset": "rllib",  # It turns on nothing that a test does not ask for.
        "algorithm": algorithm,
        "env": {"source": case(source), "args": args},
        "model": {"fcnet_hiddens": [16]} | (model or {}),
        "training": QUICK | training,
        "rllib": {"reporting": {"metrics_num_episodes_for_smoothing": 40}},
    }


def train_until(trainer, mark, iterations=60):
    for _ in range(iterations):
        result = trainer.step().row()
        if result["return_mean"] is not None and result["return_mean"] >= mark:
            return result
    pytest.fail(f"the return is {result['return_mean']} after {iterations} iterations, not {mark}")


def relay(**model):
    config = settings(
        "old_style_env.py:Relay", model=model, gamma=0.0, train_batch_size=400, use_kl_loss=False
    )
    return config | {"policies": {"bs": {"agents": "bs_*"}, "ac": {"agents": "ac_*"}}}


def only_on(framework, wanted):
    if framework != wanted:
        pytest.skip(f"written for {wanted}")


def attentive(**others):
    model = {"encoder": "attention", "attention_size": 8} | others
    return settings("teamwork.py:Tallest", model=model, num_epochs=4, use_kl_loss=False)


def scrambled(trainer, seed=0, part="weights"):
    """Give it random weights. A new network's outputs are near 0, which hides many mistakes."""
    rng = np.random.default_rng(seed)
    for name, learner in trainer.learners.items():
        state = learner.get_state(name)
        state[part] = {
            k: rng.normal(0, 0.4, v.shape).astype(v.dtype) for k, v in state[part].items()
        }
        learner.set_state(name, state)
    return trainer


def sample(trainer, steps=40):
    """Each policy's rollout."""
    return trainer.runners.local_worker.sample(steps, trainer.policy_weights()).rollouts


def evaluated(trainer, name, rollout):
    learner = trainer.learners[name]
    return learner.evaluate(learner.load({name: rollout}))[name]


def values_of(trainer, name, columns, states=()):
    """The critic's, for rows that are each a whole episode."""
    count = len(columns["obs"])
    ends = {"terminateds": np.ones(count, bool), "truncateds": np.zeros(count, bool)}
    columns = columns | ends | {"rewards": np.zeros(count)}
    rollout = Rollout(columns, {}, np.ones(count, int) if states else None, list(states))
    return evaluated(trainer, name, rollout)["vf_preds"]


def add_advantages(trainer, name, rollout):
    experiment = trainer.spec.experiment
    training = experiment.settings_of(name).training
    discounts = Horizon().discounts(training, experiment.algorithm)
    return with_advantages(
        rollout, evaluated(trainer, name, rollout), experiment.algorithm, training, discounts
    )


def updated(learner, name, rollout, coefficients):
    """The statistics of an update from a rollout that has its advantages."""
    update = Update(rollout, coefficients, np.random.default_rng(0))
    return learner.update(learner.load({name: rollout}), {name: update})[name]


def gradient_steps(trainer, name="shared"):
    return trainer.learners[name].get_state(name)["optimizer"]["steps"]


def assert_learn_alike(ours, theirs, iterations=3, tolerance=0.02):
    """The same results, and checkpoints with the same arrays that have moved the same way."""
    before = theirs.snapshot().policies
    np.testing.assert_equal(ours.snapshot().policies, before)
    for _ in range(iterations):
        found, expected = ours.step().row(), theirs.step().row()
        assert not warned(found, "fast path")
        assert found["agent_steps"] == expected["agent_steps"]
        for name, stats in expected["policies"].items():
            stats.pop("narrow_inputs", None), found["policies"][name].pop("narrow_inputs", None)
            assert found["policies"][name] == pytest.approx(
                stats, rel=tolerance, abs=tolerance / 10
            )
    found, expected = ours.snapshot().policies, theirs.snapshot().policies
    for name, parts in expected.items():
        for part, arrays in parts.items():
            kinds = [
                {k: (v.shape, v.dtype) for k, v in e.items()} for e in (found[name][part], arrays)
            ]
            assert kinds[0] == kinds[1]
            counts = [key for key, array in arrays.items() if array.dtype.kind == "i"]
            assert [found[name][part][key] for key in counts] == [arrays[key] for key in counts]
            start, own, other = (
                np.concatenate(
                    [each[name][part][key].ravel() for key in arrays if key not in counts]
                )
                for each in (before, found, expected)
            )
            assert np.linalg.norm(own - other) <= tolerance * np.linalg.norm(other - start), part
