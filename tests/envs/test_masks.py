"""A mask is applied or refused, in training and wherever the policy is deployed."""

import numpy as np
import pytest
from gymnasium.spaces import Dict, Discrete, MultiDiscrete

from harness import ConfigError, load_policy
from harness.errors import EnvError
from harness.probing.discovery import declared_layout
from harness.probing.probe import probe_env
from harness.runners.worker import SamplingFault
from harness.spaces.actions import ActionCodec
from harness.spaces.canonical import canonical
from harness.spaces.masks import in_own_order, read_masks
from tests.backends.support import sample, settings
from tests.envs.test_quirks import checked, readers
from tests.support import case, experiment

SEEN, INFOS = {"agent": np.zeros(1)}, {"agent": {"action_mask": [1, 0, 0]}}


def forbidden(**args):
    return settings("misread.py:Forbidden", args=args)


def allowed(mask, codec):
    return read_masks([mask], np.ones(1, bool), codec, str)[0].astype(int).tolist()


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"mask": [1, 1]}, "needs 3 flags.* write env.action_mask: false"),
        ({"mask": [0, 0, -1e9]}, "must have 1 or True for each allowed option"),
        ({"mask": [0.5, 0.5, 0]}, "must have 1 or True"),
        (
            {"key": "legal_actions", "mask": [0, 1]},
            "its info has legal_actions, and no action_mask",
        ),
        ({"key": "allowed_moves", "mask": [0, 1]}, "allowed_moves looks like one in another form"),
        ({"key": "mask", "mask": [0, 0, -1e9]}, "mask looks like one in another form"),
        ({"key": "invalid"}, "invalid looks like one in another form"),
        ({"key": "feasible"}, "feasible looks like one.* write env.action_mask: feasible"),
    ],
)
def test_what_may_be_a_mask_and_cannot_be_applied_is_refused(tmp_path, args, message):
    config = forbidden(**args)
    with pytest.raises(ConfigError, match=message):
        checked(tmp_path, config)
    config["env"]["action_mask"] = False
    assert not checked(tmp_path, config)["policies"]["shared"]["masked"]


def test_a_mask_in_an_attribute_is_applied_and_one_for_no_agent_is_refused(build):
    assert set(sample(build(forbidden(steps="none")))["shared"].columns["rewards"]) == {0, 1}
    (refusal,) = probe_env(experiment(case("misread.py:OldScout"))).refusals
    assert "The infos have action_mask for no agent" in refusal


def test_a_method_that_needs_other_arguments_than_an_agent_is_left_alone():
    layout = probe_env(experiment(case("misread.py:HasHelper"), {"steps": "never"}))
    assert (layout.mask_method, layout.refusals) == (None, [])


def test_a_mask_under_a_name_that_the_checks_did_not_see_ends_the_trial(build):
    trainer = build(forbidden(key="avail_actions", steps="late"))
    with pytest.raises(SamplingFault, match=r"write env\.action_mask: avail_actions"):
        sample(trainer, 600)


def test_a_policy_of_a_batched_environment_needs_its_masks_from_the_first_step(build, save):
    config = settings("misread.py:Worlds")
    config["env"]["batched"] = True
    trainer = build(config)
    assert trainer.step().row()["return_mean"] <= 1
    with pytest.raises(EnvError, match="trained with masks"):
        load_policy(save(trainer)).act(SEEN, infos={})


def test_a_baseline_may_not_take_a_masked_action(tmp_path):
    baselines = {"cheat": case("misread.py:takes_the_masked_action")}
    with pytest.raises(ConfigError, match="gave 2 for agent agent, which its action_mask forbids"):
        checked(tmp_path, forbidden() | {"baselines": baselines})


@pytest.mark.parametrize("steps", ["all", "later", "odd"])
def test_a_deployed_policy_needs_the_masks_that_training_had(build, save, tmp_path, steps):
    trainer = build(forbidden(steps=steps))
    trainer.step()
    missing = pytest.raises((EnvError, ValueError), match=r"trained with masks.* Pass the infos")
    for policy in readers(save, trainer, tmp_path):
        if steps == "all":
            with missing:
                policy.act(SEEN)
        assert policy.act(SEEN, infos=INFOS if steps == "all" else None).keys() == {"agent"}
        with missing:
            policy.act(SEEN)
        if steps == "odd":
            assert policy.act(SEEN, infos={}).keys() == {"agent"}
        else:
            with missing:
                policy.act(SEEN, infos={})
        assert policy.act(SEEN, infos=INFOS) == {"agent": 0}


def test_a_deployed_policy_needs_the_rewards_that_it_reads(build, save):
    memory = {"rnn": "gru", "lstm_use_prev_reward": True}
    policy = load_policy(save(build(settings("misread.py:Tag", model=memory))))
    policy.act(SEEN)
    with pytest.raises(EnvError, match="Pass the rewards too"):
        policy.act(SEEN)


def test_a_stored_run_reads_masks_as_it_did():
    fields = {"move": {"discrete": 2}, "attack": {"discrete": 2}}
    env = {"source": "external", "observation_space": {"discrete": 2}}
    env["action_space"] = {"dict": fields}
    today, stored = (
        declared_layout(experiment(env=env | {"is_lenient": each})).policies["shared"].actions
        for each in (False, True)
    )
    assert allowed([1, 0, 0, 1], today) == [0, 1, 1, 0]
    assert in_own_order(np.array([[0, 1, 1, 0]]), today).tolist() == [[1, 0, 0, 1]]
    assert allowed([5, 0, 0, 1], stored) == [1, 0, 0, 1]
    env = {"source": case("misread.py:Forbidden"), "args": {"key": "avail_actions"}}
    assert probe_env(experiment(env=env)).policies["shared"].masked
    assert not probe_env(experiment(env=env | {"is_lenient": True})).policies["shared"].masked


def test_a_mask_whose_keys_are_not_the_actions_goes_by_name_or_is_refused():
    codec = ActionCodec(canonical(Dict(move=Discrete(2), attack=Discrete(2)), "action"))
    assert allowed({"move_mask": [1, 0], "attack_mask": [0, 1]}, codec) == [0, 1, 1, 0]
    with pytest.raises(EnvError, match="name no parts"):
        allowed({"a_mask": [1, 0], "b_mask": [0, 1]}, codec)
    with pytest.raises(EnvError, match="give a tuple, in its order"):
        allowed({"move": [1, 0], "attack": [0, 1]}, ActionCodec(MultiDiscrete([2, 2])))
