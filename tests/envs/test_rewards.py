"""No reward is lost, or learned from twice."""

import numpy as np
import pytest

from harness import ConfigError
from harness.probing.probe import probe_env
from tests.backends.support import sample, settings, train_until
from tests.support import case, experiment

TAG = {"ours": {"agents": "runner"}, "theirs": {"agents": "chaser_*", "fixed": "random"}}


def scout(**args):
    return settings("misread.py:Scout", args=args) | {"policies": "per_agent"}


@pytest.mark.parametrize("team_reward", [None, "sum"])
def test_a_reward_after_its_agent_is_done_is_learned(build, team_reward):
    config = scout()
    config["env"]["team_reward"] = team_reward
    assert train_until(build(config), 0.95)["uncredited_rewards"] == 0


def test_a_reward_at_the_end_of_a_long_episode_reaches_an_action_of_an_earlier_batch(build):
    trainer = build(scout(delay=100))
    batches = [sample(trainer, 40).get("scout") for _ in range(16)]
    rows = [each.columns for each in batches if each]
    assert len(rows) == 6
    assert all(each["rewards"] == each["actions"][:, 0] for each in rows)


def test_an_old_api_says_in_its_infos_that_an_agent_ran_out_of_time(build):
    rollouts = sample(build(settings("misread.py:OldScout") | {"policies": "per_agent"}))
    assert rollouts["scout"].columns["terminateds"].all()
    assert not rollouts["base"].columns["terminateds"].any()


def test_the_checks_play_on_for_an_agent_that_leaves_late():
    assert probe_env(
        experiment(case("misread.py:Scout"), {"delay": 60, "leaves_at": 40})
    ).reward_wait


def test_leaving_early_does_not_escape_the_discount(build):
    columns = sample(build(scout(more=2)))["scout"].columns
    assert columns["rewards"] == pytest.approx(columns["actions"][:, 0] * (1 + 0.9 + 0.81))


def test_leaving_early_does_not_escape_the_discount_that_is_found(build):
    config = scout(more=2)
    config["training"]["gamma"] = "auto"
    columns = sample(build(config))["scout"].columns
    assert columns["actions"].any()
    assert columns["rewards"] == pytest.approx(columns["actions"][:, 0] * (1 + 0.998 + 0.998**2))


def test_late_rewards_that_the_checks_did_not_see_are_waited_for_from_the_first_on(build):
    trainer = build(scout(from_episode=30))
    assert trainer.spec.layout.reward_wait == 0
    assert train_until(trainer, 0.95)["uncredited_rewards"] == 1


def test_a_reward_for_no_agent_is_refused():
    (refusal,) = probe_env(experiment(case("misread.py:Scout"), {"payee": "team"})).refusals
    assert "rewards team, which never has an observation" in refusal
    with pytest.raises(ConfigError, match="has the reward 1 for __all__"):
        probe_env(experiment(case("misread.py:Scout"), {"payee": "__all__"}))


@pytest.mark.parametrize("kind", ["sum", "mean"])
def test_a_team_is_the_policies_that_learn(build, kind):
    config = settings("misread.py:Tag") | {"policies": TAG}
    config["env"]["team_reward"] = kind
    columns = sample(build(config))["ours"].columns
    np.testing.assert_equal(columns["rewards"], 2 * columns["actions"][:, 0] - 1)


@pytest.mark.parametrize(("chasers", "is_refused"), [(1, True), (2, False)])
def test_a_team_whose_rewards_cancel_out_is_refused(chasers, is_refused):
    env = {"source": case("misread.py:Tag"), "args": {"chasers": chasers}, "team_reward": "sum"}
    assert ("cancel out" in "".join(probe_env(experiment(env=env)).refusals)) == is_refused


def test_a_game_that_never_clears_its_sums_pays_each_reward_once(build):
    trainer = build(settings("misread.py:Careless", args={"forgets": "clear"}))
    assert set(sample(trainer)["shared"].columns["rewards"]) == {1}


def test_a_game_that_never_adds_up_its_rewards_is_refused():
    with pytest.raises(ConfigError, match=r"Call self\._accumulate_rewards"):
        probe_env(experiment(case("misread.py:Careless"), {"forgets": "add"}))
