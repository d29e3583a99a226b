"""With the same weights, environment and actions, both samplers give the same rollouts."""

import numpy as np
import pytest

from harness.sampling import rollout as c
from tests.backends.support import add_advantages, sample, scrambled
from tests.cases.scripted import number_of
from tests.support import case

LSTM = {
    "rnn": "lstm",
    "lstm_cell_size": 6,
    "max_seq_len": 3,
    "lstm_use_prev_action": True,
    "lstm_use_prev_reward": True,
}
COMPARED = (
    *(c.OBS, c.ACTIONS, c.REWARDS, c.LOGP, c.LOGITS, c.TERMINATED, c.TRUNCATED),
    *(c.VALUES, c.ADVANTAGES, c.VALUE_TARGETS),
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
        "preset": "rllib",
        "env": {"source": case("scripted.py:Scripted"), "args": {"anchored": anchored}},
        "policies": {
            "a": {"agents": "a_*", "training": {"gamma": 0.9, "lambda": 0.8}},
            "b": {"agents": "b_*", "training": {"gamma": 0.5, "lambda": 0.3}},
        },
        "model": {"fcnet_hiddens": [6], **model},
        "training": {"train_batch_size": batch},
    }


def collect(trainer, steps, count):
    samples = (sample(trainer, steps).items() for _ in range(count))
    return [{name: add_advantages(trainer, name, each) for name, each in one} for one in samples]


def by_number(rollout):
    numbers = np.array([number_of(row) for row in rollout.columns[c.OBS]])
    table = {key: rollout.columns[key][numbers.argsort()] for key in COMPARED}
    if rollout.seq_lens is not None:
        firsts = numbers[np.cumsum(rollout.seq_lens) - rollout.seq_lens]
        table["sequences"] = np.c_[firsts, rollout.seq_lens][firsts.argsort()]
        table["states"] = np.hstack(rollout.states)[firsts.argsort()]
    return table


@pytest.mark.parametrize("model", [{}, LSTM], ids=["feed-forward", "lstm"])
@pytest.mark.ray
def test_rollouts_are_equal_under_churn_turns_and_cuts(build, framework, model):
    reference = collect(scrambled(build(config(model), sampler="rllib")), 7, 15)
    actions = {
        number_of(row): action
        for one in reference
        for rollout in one.values()
        for row, action in zip(rollout.columns[c.OBS], rollout.columns[c.ACTIONS], strict=True)
    }
    trainer = scrambled(build(config(model)))
    worker = trainer.runners.local_worker
    worker._actors = {
        name: Replay(each, actions) for name, each in worker._training_actors().items()
    }

    for ours, theirs in zip(collect(trainer, 7, 15), reference, strict=True):
        assert ours.keys() == theirs.keys()
        for name in ours:
            expected = by_number(theirs[name])
            for key, values in by_number(ours[name]).items():
                np.testing.assert_allclose(values, expected[key], atol=2e-5, rtol=1e-4, err_msg=key)
    assert len(actions) > 200


@pytest.mark.ray
def test_no_row_is_lost_when_every_agent_leaves_or_rests_at_once(build, framework):
    def rows(sampler, count):
        samples = collect(build(config({}, anchored=False, batch=100), sampler=sampler), 100, count)
        return {
            number_of(row): (reward, terminated)
            for one in samples
            for each in one.values()
            for row, reward, terminated in zip(
                each.columns[c.OBS],
                each.columns[c.REWARDS],
                each.columns[c.TERMINATED],
                strict=True,
            )
        }

    ours, theirs = rows("columnar", 6), rows("rllib", 7)
    assert len(ours) > 1000
    assert ours.items() <= theirs.items()
