"""Environments in which one object steps many worlds."""

import inspect
import json
from importlib.util import find_spec
from unittest.mock import Mock

import numpy as np
import pytest
from hypothesis import HealthCheck, given
from hypothesis import settings as examples
from hypothesis import strategies as st
from PIL import Image

import harness
from harness import ConfigError, TrialError
from harness.envs.batched.worlds import Worlds
from harness.envs.vector.global_state import GLOBAL_STATE
from harness.probing.probe import probe_env
from tests.backends.support import only_on, sample, settings, train_until
from tests.support import ROOT, case, experiment, warned, write

MODES = ["NEXT_STEP", "SAME_STEP", "DISABLED"]
needs_vmas = pytest.mark.skipif(not find_spec("vmas"), reason="needs vmas")


def assert_follows_the_counters(rollouts, worlds_and_steps):
    """World n ends at step n + 2, and is truncated there if n is odd."""
    for rollout in rollouts.values():
        columns, (world, step) = rollout.columns, worlds_and_steps(rollout, rollout.columns)
        is_last = step == world + 1
        assert (step <= world + 1).all() and set(world) == {0, 1, 2, 3}
        np.testing.assert_array_equal(columns["terminateds"], is_last & (world % 2 == 0))
        assert columns["truncateds"][is_last & (world % 2 == 1)].all()
        goes_on = ~(columns["terminateds"] | columns["truncateds"])
        assert (np.diff(step)[goes_on[:-1]] == 1).all() and not goes_on[-1]
        cut = columns["truncateds"]
        final = worlds_and_steps(rollout, rollout.final_inputs)
        np.testing.assert_array_equal(final, [world[cut], step[cut] + 1])


@pytest.mark.parametrize("mode", MODES)
def test_each_autoreset_mode_gives_each_world_its_own_episodes(build, mode):
    trainer = build(settings("batched.py:counters", args={"mode": mode}), paths="planned")
    for _ in range(3):
        result = trainer.runners.local_worker.sample(41, trainer.policy_weights())
        stats, rollout = result.episode_stats, result.rollouts["shared"]
        assert 41 <= stats.env_steps == stats.agent_steps == len(rollout) < 45
        assert_follows_the_counters(result.rollouts, lambda _, table: table["obs"][:, 3:].T)
        np.testing.assert_array_equal(rollout.columns["rewards"], rollout.columns["obs"][:, 3] + 1)
        assert {(e.length, e.total) for e in stats.episodes} == {(2, 2), (3, 6), (4, 12), (5, 20)}
        lasts = [episode.length - 2 for episode in stats.episodes]
        assert stats.infos.means() == {"one": 1, "last": pytest.approx(np.mean(lasts))}


@st.composite
def conventions(draw):
    def one_of(*options):
        return draw(st.sampled_from(options))

    args = {"masks": one_of("info", "method", "lists"), "is_sparse": draw(st.booleans())}
    if one_of("VecEnv", "VectorEnv", "VectorEnv") == "VecEnv":
        args |= {"final": "terminal_observation", "infos": "list", "values": 4}
        return "LapsVecEnv", args
    args |= {"mode": one_of("SAME_STEP", "NEXT_STEP"), "values": one_of(4, 5)}
    args |= {"declared": one_of(None, "SAME_STEP", "NEXT_STEP"), "num_envs": one_of(4, 8)}
    args["final"] = one_of("final_obs", "final_observation", "terminal_observation")
    args["infos"] = one_of("list", "arrays", "objects", "ended rows", "final_info")
    return one_of("Laps", "LapsVectorEnv"), args


@examples(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(conventions())
def test_every_convention_credits_each_reward_once_and_obeys_its_masks(build, convention):
    name, args = convention
    trainer = build(settings(f"batched.py:{name}", args=args), paths="planned")
    assert not trainer.spec.layout.refusals
    result = trainer.runners.local_worker.sample(80, trainer.policy_weights())
    assert_follows_the_counters(result.rollouts, lambda _, table: table["obs"].T)
    columns, stats = result.rollouts["shared"].columns, result.episode_stats
    world, step = columns["obs"].T
    paid = (step == world + 1) if args["is_sparse"] else 10**-step
    np.testing.assert_allclose(columns["rewards"], paid, rtol=1e-6)
    assert (columns["actions"].ravel() == (world + step) % 3).all()
    assert {each.length for each in stats.episodes} == {2, 3, 4, 5}
    assert stats.infos.means()["won"] == pytest.approx(len(stats.episodes) / len(step))


@pytest.mark.parametrize("declared", [None, "SAME_STEP", "NEXT_STEP"])
@pytest.mark.parametrize("mode", ["SAME_STEP", "NEXT_STEP"])
@pytest.mark.parametrize("shows", ["observations", "rewards", "lengths"])
def test_one_sign_is_enough_to_find_the_mode(mode, declared, shows):
    args = {"mode": mode, "declared": declared, "shows": shows}
    layout = probe_env(experiment(case("batched.py:Foggy"), args))
    if (mode, declared, shows) == ("SAME_STEP", "NEXT_STEP", "rewards"):
        assert "pays rewards in that step. Write env.autoreset" in layout.refusals[0]
    else:
        assert (layout.worlds.autoreset, layout.refusals) == (mode.lower(), [])


@pytest.mark.parametrize(
    ("args", "error"),
    [
        ({"mode": "SAME_STEP"}, "stepping it does not show.*env.autoreset"),
        ({"mode": "DISABLED", "shows": "lengths"}, "does not begin another.*env.autoreset"),
        ({"mode": "DISABLED", "declared": "NEXT_STEP", "shows": "lengths"}, "not begin another"),
        ({"mode": "DISABLED", "declared": "DISABLED", "shows": "observations"}, "only the marked"),
    ],
)
def test_a_mode_that_cannot_be_found_or_does_not_work_is_refused(tmp_path, args, error):
    file = write(tmp_path, {"env": {"source": case("batched.py:Foggy"), "args": args}})
    with pytest.raises(ConfigError, match=error):
        harness.check(file)
    if args["mode"] == "SAME_STEP":
        assert not harness.check(file, overrides=["env.autoreset=same_step"])["notes"]


def test_a_declared_mode_that_the_check_could_not_try_is_watched_in_training(build, monkeypatch):
    monkeypatch.setattr("harness.probing.autoreset.BRIEFLY", (1, 1))
    args = {"mode": "SAME_STEP", "declared": "NEXT_STEP", "shows": "rewards"}
    with pytest.raises(TrialError, match=r"rewarded in the step after.*env.autoreset"):
        build(settings("batched.py:Foggy", args=args)).step()
    trainer = build(settings("batched.py:Laps", args={"declared": "NEXT_STEP"}))
    assert_follows_the_counters(sample(trainer), lambda _, table: table["obs"].T)


@pytest.mark.parametrize("mode", MODES)
def test_a_central_critic_gets_each_worlds_state_and_its_last_one(build, mode):
    args = {"mode": mode, "declared": mode, "final_state": True}
    config = settings("batched.py:LapsVectorEnv", args=args, model={"critic": "central"})
    rollout = sample(build(config))["shared"]
    for table in (rollout.columns, rollout.final_inputs):
        np.testing.assert_array_equal(table[GLOBAL_STATE], table["obs"][:, [0, 1, 1]] + 100)
    args["final_state"] = False
    config["env"]["args"] = args
    assert ("final_state" in str(build(config).spec.layout.refusals)) == (mode == "SAME_STEP")
    config["env"]["global_state"] = "observations"
    layout = build(config).spec.layout
    assert (layout.policies["shared"].critic_inputs, layout.refusals) == (2, [])


@pytest.mark.parametrize("mode", MODES)
def test_the_action_masks_method_of_each_world_is_obeyed(build, mode):
    trainer = build(settings("batched.py:informants", args={"mode": mode, "has_method": True}))
    assert sample(trainer)["shared"].columns["actions"].min() == 2


def test_a_flat_mask_is_in_the_order_of_the_action_space(build):
    row = build(settings("batched.py:ordered") | {"evaluation": {"every": 1}}).step().row()
    assert row["return_mean"] == row["evaluation"]["return_mean"] == 1


@pytest.mark.parametrize("mode", MODES)
def test_evaluation_plays_whole_episodes_of_the_first_world(build, save, mode):
    config = settings("batched.py:counters", args={"mode": mode})
    trainer = build(config | {"evaluation": {"every": 1, "episodes": 3}})
    assert trainer.step().row()["evaluation"]["return_mean"] == 2
    scores = harness.evaluate(save(trainer), episodes=3)
    assert scores["returns"] == [2, 2, 2] and scores["info"] == {"one": 1, "last": 0}


@pytest.mark.parametrize("mode", MODES)
def test_infos_give_each_world_its_mask_and_a_reset_counts_in_no_mean(build, mode):
    config = settings("batched.py:informants", args={"mode": mode})
    result = build(config | {"evaluation": {"every": 1, "episodes": 5}}).step().row()
    assert (result["info"]["score"], result["info"]["rare"]) == (1, None)
    assert warned(result, "info/rare has no mean where a step gave NaN")
    if mode == "NEXT_STEP":
        assert result["info"]["episode/l"] == pytest.approx(result["episode_len_mean"])


@pytest.mark.parametrize("masks_from", [["reset", "reset_at"], []], ids=str)
def test_reset_at_takes_nothing_from_the_infos_of_the_step_before_it(build, masks_from):
    trainer = build(settings("batched.py:InPlace", args={"masks_from": masks_from}))
    assert trainer.step().row()["info"] == {
        "won": pytest.approx(len(trainer.recent_episodes) / 120)
    }


def test_worlds_that_are_told_how_to_render_can_be_filmed(build, save, tmp_path):
    run = save(build(settings("batched.py:InPlace")))
    harness.evaluate(run, episodes=1, video=tmp_path / "film.gif")
    with Image.open(tmp_path / "film.gif") as film:
        assert film.size == (8, 6)


def test_reset_at_must_give_masks_if_reset_does(build):
    with pytest.raises(TrialError, match=r"reset_at\(\) gives none"):
        build(settings("batched.py:InPlace", args={"masks_from": ["reset"]})).step().row()


def test_an_evaluation_that_seeds_pytorch_does_not_rewind_training(build, framework):
    only_on(framework, "torch")
    batches = []
    for evaluation in ({}, {"every": 1, "episodes": 1}):
        trainer = build(settings("batched.py:Tensors") | {"evaluation": evaluation})
        trainer.step()
        batches.append(sample(trainer)["shared"].columns["obs"])
    np.testing.assert_array_equal(*batches)


@pytest.mark.parametrize("mode", [None, "NEXT_STEP", "SAME_STEP"])
def test_tensors_of_several_agents_with_a_policy_each(build, framework, mode):
    only_on(framework, "torch")
    config = settings("batched.py:Tensors", args={"mode": mode}) | {"policies": "per_agent"}
    trainer = build(config, paths="planned")
    assert trainer.spec.paths.acting_together == (("agent_0", "agent_1"),)
    assert_follows_the_counters(sample(trainer), lambda _, table: 8 * table["obs"][:, :2].T)
    result = train_until(trainer, 5.5)
    assert result["return_mean"] > 0.9 * 2 * result["episode_len_mean"] - 0.5


def test_teams_scripts_memory_and_a_curriculum_work_on_worlds(build, framework):
    only_on(framework, "torch")
    config = settings("batched.py:Tensors", model={"critic": "central", "rnn": "gru"})
    config["env"] |= {"team_reward": "sum", "frame_stack": 2, "normalize": True, "batched": True}
    config["policies"] = {"a": {"agents": "*0"}, "b": {"agents": "*1", "fixed": "random"}}
    stages = [{"args": {"num_envs": 4}, "until": 1}, {"args": {"num_envs": 1}}]
    trainer = build(config | {"curriculum": {"metric": "iterations", "stages": stages}})
    assert set(sample(trainer)["a"].columns["rewards"]) == {0, 1}
    assert [trainer.step().row()["episode_len_mean"] > 2 for _ in range(2)] == [True, False]


def test_a_gymnasium_id_is_made_as_a_vector_and_the_preset_fits_its_worlds(tmp_path):
    config = {"preset": "standard", "env": {"source": "CartPole-v1", "batched": True}}
    description = harness.check(write(tmp_path, config), overrides=["env.args.num_envs=300"])
    assert description["training"]["train_batch_size"] == 300 * 16 and not description["notes"]
    choices = {each["what"]: each["value"] for each in description["plan"]["choices"]}
    assert (choices["worlds"], choices["env runners"], choices["envs per runner"]) == (
        "300",
        "0",
        "1",
    )
    overrides = ["env.args.num_envs=300", "training.train_batch_size=1000"]
    (note,) = harness.check(write(tmp_path, config), overrides=overrides)["notes"]
    assert "Raise it to 2,400" in note
    assert "has one world" in harness.check(write(tmp_path, config))["notes"][0]


@pytest.mark.parametrize(
    ("override", "error"),
    [
        ("env.batched=false", "gives a VectorEnv"),
        ("resources.envs_per_runner=2", "a runner has one object"),
        ("env.randomize={num_envs: {choice: [2, 3]}}", "its own arguments"),
        ("rllib.env_runners.batch_mode=complete_episodes", "need not end together"),
        ("sampler=rllib", "A batched environment needs the columnar sampler"),
        ("env={source: airnet, args: null, batched: true}", "has no num_envs"),
        ("env={source: CartPole-v1, args: {num_envs: 2}}", "needs env.batched: true"),
        ("env.autoreset=same_step", "the environment does next_step"),
        ("env={source: airnet, args: null, autoreset: same_step}", "only for a batched"),
    ],
)
def test_what_cannot_work_with_worlds_is_refused(tmp_path, override, error):
    file = write(tmp_path, {"env": {"source": case("batched.py:counters")}})
    with pytest.raises(ConfigError, match=error):
        harness.check(file, overrides=["env.args={mode: NEXT_STEP}", override])


def test_a_reward_for_all_worlds_and_a_missing_final_observation_are_errors(build, framework):
    only_on(framework, "torch")
    with pytest.raises(ConfigError, match="not one number for each of its 4 worlds"):
        build(settings("batched.py:Tensors", args={"fault": "rewards"}))
    config = settings("batched.py:Tensors", args={"fault": "final", "mode": "SAME_STEP"})
    trainer = build(config)
    assert "final_obs" in trainer.spec.layout.refusals[0]
    with pytest.raises(TrialError, match=r"final_obs.*time_limit: terminal"):
        trainer.step()
    config["env"]["time_limit"] = "terminal"
    assert build(config).step().row()["env_steps"] == 120


@needs_vmas
@pytest.mark.parametrize("args", [{}, {"continuous_actions": False, "dict_spaces": True}], ids=str)
def test_vmas_is_truncated_at_its_time_limit_and_evaluation_leaves_it_alone(build, args):
    config = settings("", train_batch_size=24)
    args = {"scenario": "navigation", "num_envs": 3, "n_agents": 2, "max_steps": 4} | args
    config["env"] = {"source": "vmas:make_env", "args": args}
    starts = []
    for evaluation in ({}, {"every": 1, "episodes": 1}):
        trainer = build(config | {"evaluation": evaluation})
        assert trainer.step().row()["episode_len_mean"] == 4
        columns = sample(trainer, 24)["shared"].columns
        assert not columns["terminateds"].any() and columns["truncateds"].sum() == 12
        starts.append(columns["obs"])
    np.testing.assert_array_equal(*starts)


@needs_vmas
@pytest.mark.parametrize(
    ("scenario", "calls"),
    # The last two choose something for all worlds at a full reset, and must be reset one by one.
    [("navigation", 2), ("transport", 2), ("simple_adversary", 10), ("sampling", 10)],
)
def test_vmas_worlds_that_end_together_leave_the_others_alone(scenario, calls, monkeypatch):
    import torch
    import vmas

    ours, twin = (vmas.make_env(scenario, 20, max_steps=50, seed=0) for _ in range(2))
    reset_at = Mock(wraps=ours.reset_at)
    reset_at.__signature__ = inspect.signature(ours.reset_at)
    monkeypatch.setattr(ours, "reset_at", reset_at)
    worlds, untouched = (Worlds(env, experiment().env) for env in (ours, twin))
    ends = torch.arange(20) % 2 == 0
    for _ in range(3):  # A landmark that all worlds share may be drawn again by chance.
        worlds.reset(1), untouched.reset(1), reset_at.reset_mock()
        ours.steps[ends] = 48
        for number in range(4):
            actions = dict(zip(worlds.agents, twin.get_random_actions(), strict=True))
            step, expected = worlds.step(actions), untouched.step(actions)
            for agent in worlds.agents:
                seen, unreset = step.observations[agent], expected.observations[agent]
                torch.testing.assert_close(seen[~ends], unreset[~ends])
                torch.testing.assert_close(
                    step.rewards[agent][~ends], expected.rewards[agent][~ends]
                )
                assert (seen[ends] != unreset[ends]).any(dim=1).all() == (number > 0)
        assert ours.steps.tolist() == [2, 4] * 10
    assert reset_at.call_count == calls
    if scenario == "navigation":  # Its reward is the change in a distance that it keeps by world.
        worlds.reset(1), ours.steps.masked_fill_(ends, 49), worlds.step(actions)
        for each in ours.agents:
            distance = (each.state.pos - each.goal.state.pos).norm(dim=1)
            torch.testing.assert_close(each.pos_shaping, distance)


@needs_vmas
def test_vmas_worlds_that_end_together_keep_what_outlasts_an_episode():
    import torch
    import vmas
    from vmas.scenarios.navigation import Scenario

    class Levels(Scenario):
        def reset_world_at(self, env_index=None):
            super().reset_world_at(env_index)
            if env_index is None:
                self.level = torch.zeros(self.world.batch_dim)
            else:
                self.level[env_index] += 1

    env = vmas.make_env(Levels(), 20, max_steps=50, seed=0)
    worlds, ends = Worlds(env, experiment().env), torch.arange(20) % 2 == 0
    worlds.reset(1)
    for _ in range(3):
        env.steps[ends] = 49
        worlds.step(dict(zip(worlds.agents, env.get_random_actions(), strict=True)))
    assert env.scenario.level.tolist() == [3, 0] * 10


@needs_vmas
@pytest.mark.ray
def test_vmas_navigation_learns_and_is_resumed_and_evaluated(cli, tmp_path):
    run, file = tmp_path / "run", ROOT / "configs/vmas_navigation.yaml"
    small = "env.args={scenario: navigation, n_agents: 1, max_steps: 25, num_envs: 64}"
    no_film = "--set=report.play=false"
    for arguments in (
        ("train", file, "--out", run, "--set", small, "--set=stop={env_steps: 30000}", no_film),
        ("resume", run, "--set", "stop.env_steps=32000"),
    ):
        result = cli(*arguments, env={"HARNESS_GPU": "none"})
        assert result.returncode == 0, result.stdout + result.stderr
    scores = json.loads(cli("evaluate", run, "--episodes", 10, "--json").stdout)
    assert scores["return_mean"] > scores["random"]["return_mean"] + 0.2


def test_a_cost_that_a_reset_pays_too_is_no_sign_of_the_mode():
    args = {"mode": "NEXT_STEP", "declared": None, "shows": "nothing", "cost": 0.01}
    (refusal,) = probe_env(experiment(case("batched.py:Foggy"), args)).refusals
    assert "Write env.autoreset" in refusal
