"""Hooks are shown what stock RLlib 2.61 shows them, however the learner's rows are encoded."""

import numpy as np
import pytest

from harness.errors import TrialError
from harness.sampling import rollout as c
from harness.spaces.masks import MASK
from tests.backends.support import LSTM, only_on, sample, settings
from tests.support import case

pytestmark = pytest.mark.ray


def calling(name, env, batch=7, **args):
    config = settings(
        f"witnessed.py:{env}", args=args, train_batch_size=batch, minibatch_size=batch
    )
    config["env"]["normalize"] = True
    config["rllib"]["callbacks"] = {"callbacks_class": case(f"witnessed.py:{name}")}
    return config


def notes_of(trainer, framework, iterations=2):
    for _ in range(iterations):
        trainer.step()
    runner = trainer.algorithm.env_runner_group.local_env_runner
    return (runner._callbacks[0] if framework == "torch" else runner.callbacks).notes


def test_a_single_agents_hooks_get_a_single_agents_episode(build, framework):
    only_on(framework, "torch")
    config = calling("SingleEpisodes", "Lift")
    config["rllib"]["environment"] = {"clip_rewards": 1}
    trainer = build(config, sampler="rllib")
    notes = notes_of(trainer, framework)
    assert notes["start"] == [{"began": 1}] * 3
    assert notes["step"] == [(True, (2,))] * 14
    whole = {
        "kinds": ("SingleAgentEpisode", True),
        "floors": [10, 20, 30, 40, 50],
        "steps": 5,
        "return": 15,
        "ending": (False, True),
        "env": "Lift",
    }
    assert notes["end"] == [whole] * 2
    assert notes["sample"] == [
        [[0, 10, 20, 30, 40, 50], [0, 10, 20]],
        [[20, 30, 40, 50], [0, 10, 20, 30, 40]],
    ]
    assert sample(trainer, 7)["shared"].columns[c.REWARDS].tolist() == [1] * 7
    assert trainer.algorithm.get_module() is trainer.algorithm.get_module("shared") is not None


def test_a_single_agents_batches_have_the_default_ids_and_its_own_values(build, framework):
    only_on(framework, "tensorflow")
    trainer = build(calling("SingleBatches", "Lift"), sampler="rllib", eager=True)
    notes = notes_of(trainer, framework)
    end = {("agent0", "default_policy"): 15}, ["switch"], ["default_policy"]
    assert notes["end"] == [end] * 2
    assert notes["trajectory"][1] == ("default_policy", [[0, 0, 1], [10, 0, 1]], True)
    assert notes["sample"][0] == ("MultiAgentBatch", [10, 20, 30, 40, 50, 10, 20])
    assert np.abs(sample(trainer, 7)["shared"].columns[c.OBS]).max() < 5
    assert trainer.algorithm.get_policy() is trainer.algorithm.get_policy("shared") is not None


def test_a_teams_hooks_get_whole_infos_and_the_environments_rewards(build, framework):
    config = calling("TeamEpisodes", "Turns", batch=8, tells_all=True)
    config["env"]["team_reward"] = "sum"
    trainer = build(config, sampler="rllib", eager=True)
    notes = notes_of(trainer, framework, 1)
    assert notes["step"] == [[{"t": t}] * 3 for t in (1, 2, 3, 4)] * 2
    assert notes["end"] == [4 * 2 + 3 * 5] * 2
    if framework == "torch":
        assert notes["trajectory"][2:4] == [({"b": 3}, ["b"]), ({"a": 4, "b": 4}, ["a", "b"])]
    rewards = sample(trainer, 8)["shared"].columns[c.REWARDS]
    assert sorted(rewards) == sorted([2 + 7, 7 + 7, 7 + 7, 7] * 2)


def test_a_bonus_that_a_hook_adds_is_learned_from(build, framework):
    trainer = build(calling("AddsBonus", "Lift", batch=5), sampler="rllib", eager=True)
    assert sample(trainer, 5)["shared"].columns[c.REWARDS].tolist() == [3, 3, 3, 3, 103]


def test_a_change_to_observations_that_would_be_lost_is_refused(build, framework):
    trainer = build(calling("ChangesObservations", "Lift"), sampler="rllib", eager=True)
    with pytest.raises(TrialError, match="the network takes them encoded"):
        trainer.step()


@pytest.mark.parametrize(
    ("where", "model", "runners"), [("info", {}, 1), ("observation", LSTM, 0), ("method", {}, 0)]
)
def test_masks_bind_sampling_the_loss_and_evaluation(build, framework, where, model, runners):
    config = settings("witnessed.py:Gates", args={"where": where}, model=model, num_epochs=1)
    config["evaluation"] = {"every": 1, "explore": True}
    trainer = build(config, sampler="rllib", env_runners=runners, envs_per_runner=3, eager=True)
    result = trainer.step().row()
    assert result["info"]["illegal"] == result["evaluation"]["info"]["illegal"] == 0
    # A new policy is uniform, over two actions on half of the steps and three on the others.
    stats = result["policies"]["shared"]
    assert stats["entropy"] == pytest.approx(np.log(2 * 3) / 2, abs=0.01)
    assert stats["approx_kl"] == pytest.approx(0, abs=1e-5)
    columns = trainer.runners.sample(trainer.policy_weights()).rollouts["shared"].columns
    assert columns[MASK].mean(axis=0).tolist() == [1, 1, 0.5]
