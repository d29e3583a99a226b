"""With the same weights, environment and actions, both samplers give the same columns."""

import numpy as np
import pytest

from harness.sampling import rollout as c
from tests.cases.scripted import number_of
from tests.support import case

LSTM = {
    "use_lstm": True,
    "lstm_cell_size": 6,
    "max_seq_len": 3,
    "lstm_use_prev_action": True,
    "lstm_use_prev_reward": True,
}
COMPARED = (
    *(c.OBS, c.ACTIONS, c.REWARDS, c.LOGP, c.LOGITS, c.VALUES, c.NEXT_VALUES),
    *(c.ADVANTAGES, c.TARGETS, c.TERMINATED, c.ENDS),
)


class Replay:
    """Asks the real actor again and again, until each row has drawn the action on record."""

    def __init__(self, actor, actions):
        self.actor, self.actions, self.initial_state = actor, actions, actor.initial_state

    def act(self, rows, state, explore, extras):
        output = self.actor.act(rows, state, explore, extras)
        for index, row in enumerate(rows):
            wanted = self.actions.get(number_of(row), output.actions[index])
            while (output.actions[index] != wanted).any():
                again = self.actor.act(rows, state, explore, extras)
                output.actions[index], output.logp[index] = (
                    again.actions[index],
                    again.logp[index],
                )
        return output


def config(model, anchored=True, batch=7):
    return {
        "env": {"source": case("scripted.py:Scripted"), "args": {"anchored": anchored}},
        "policies": {
            "a": {"agents": "a_*", "training": {"gamma": 0.9, "lambda": 0.8}},
            "b": {"agents": "b_*", "training": {"gamma": 0.5, "lambda": 0.3}},
        },
        "model": {"fcnet_hiddens": [6], **model},
        "training": {"train_batch_size": batch},
    }


def scrambled(trainer):
    """Fresh heads give values near 0, which would hide a wrong bootstrap."""
    rng = np.random.default_rng(0)
    for learner in trainer.learners.values():
        parts = learner.export()
        weights = parts["weights"].items()
        parts["weights"] = {k: rng.normal(0, 0.4, v.shape).astype(v.dtype) for k, v in weights}
        learner.load(parts)
    return trainer


def collect(trainer, steps, count):
    return [
        trainer.env_runner.collect(steps, trainer.policy_weights()).columns for _ in range(count)
    ]


def by_number(columns):
    numbers = np.array([number_of(row) for row in columns.rows[c.OBS]])
    table = {key: columns.rows[key][numbers.argsort()] for key in COMPARED}
    if columns.seq_lens is not None:
        firsts = numbers[np.cumsum(columns.seq_lens) - columns.seq_lens]
        table["sequences"] = np.c_[firsts, columns.seq_lens][firsts.argsort()]
        table["states"] = np.hstack(columns.states)[firsts.argsort()]
    return table


@pytest.mark.parametrize("model", [{}, LSTM], ids=["feed-forward", "lstm"])
def test_columns_are_equal_under_churn_turns_and_cuts(build, model):
    reference = collect(scrambled(build(config(model), sampler="rllib")), 7, 50)
    actions = {
        number_of(row): action
        for sample in reference
        for columns in sample.values()
        for row, action in zip(columns.rows[c.OBS], columns.rows[c.ACTIONS], strict=True)
    }
    trainer = scrambled(build(config(model)))
    runner = trainer.env_runner
    runner.load_weights(trainer.policy_weights().weights)
    runner._refresh_actors()
    runner._actors = {name: Replay(actor, actions) for name, actor in runner._actors.items()}

    for ours, theirs in zip(collect(trainer, 7, 50), reference, strict=True):
        assert ours.keys() == theirs.keys()
        for name in ours:
            expected = by_number(theirs[name])
            for key, values in by_number(ours[name]).items():
                np.testing.assert_allclose(values, expected[key], atol=2e-5, rtol=1e-4, err_msg=key)
    assert len(actions) > 800


def test_no_row_is_lost_when_every_agent_leaves_or_rests_at_once(build):
    def rows(sampler, count):
        samples = collect(build(config({}, anchored=False, batch=100), sampler=sampler), 100, count)
        return {
            number_of(row): (reward, terminated)
            for sample in samples
            for each in sample.values()
            for row, reward, terminated in zip(
                each.rows[c.OBS], each.rows[c.REWARDS], each.rows[c.TERMINATED], strict=True
            )
        }

    ours, theirs = rows("columnar", 6), rows("rllib", 7)
    assert len(ours) > 1000
    assert ours.items() <= theirs.items()


def test_numpy_acts_as_the_framework_does_with_every_activation(build):
    models = {
        "a_0": {"fcnet_activation": "relu", "free_log_std": True},
        "a_1": {"fcnet_activation": "elu", "vf_share_layers": True},
        "b_0": {"fcnet_activation": "swish"},
        "b_1": {"fcnet_activation": "linear"},
    }
    policies = {name: {"agents": name, "model": model} for name, model in models.items()}
    settings = {"env": {"source": case("tasks.py:Dials")}, "model": {"fcnet_hiddens": [5, 4]}}
    trainer = scrambled(build(settings | {"policies": policies}))
    for name, columns in collect(trainer, 8, 1)[0].items():
        actor = trainer.env_runner.make_actor(name, np.random.default_rng(0))
        output = actor.act(columns.rows[c.OBS], [], False, {})
        np.testing.assert_allclose(columns.rows[c.LOGITS], output.logits, atol=1e-5)
        np.testing.assert_allclose(columns.rows[c.VALUES], output.values, atol=1e-5)
