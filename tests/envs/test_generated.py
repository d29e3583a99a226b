"""Generated environments: any API, spaces, order of keys, size of numbers, masks and turns."""

import pickle
import shutil

import numpy as np
import pytest
from gymnasium.spaces import flatten
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from harness import export, load_policy
from harness.envs.schedule import make_envs
from harness.envs.vector.env import MultiAgentVectorEnv
from harness.inference import run_policy
from harness.models.actor import RandomActor
from harness.probing.probe import probe_env
from harness.sampling.collector import Collector
from tests.backends.support import scrambled
from tests.cases.generated import STEPS, action_space
from tests.support import case, experiment

leaves = st.one_of(
    st.integers(2, 4), st.builds(dict, multi=st.lists(st.integers(2, 3), min_size=1, max_size=2))
)
keys = st.permutations(["move", "attack", "Zoom"])


def containers(parts):
    lists = st.lists(parts, min_size=2, max_size=3)
    pairs = st.builds(lambda k, v: [list(pair) for pair in zip(k, v, strict=False)], keys, lists)
    return st.builds(dict, dict=pairs) | st.builds(dict, tuple=lists)


@st.composite
def games(draw, apis=("Game", "Single", "Parallel", "TurnBased", "Arrays")):
    """The name of a class, and its arguments."""
    api = draw(st.sampled_from(apis))
    size, offset = draw(st.sampled_from([(1e-10, 0), (1, 0), (9, 1.7e9), (3e9, 0), (1e12, 0)]))
    args = {
        "agents": draw(st.integers(1, 3)),
        "turns": draw(st.sampled_from(["together", "in turn", "at random"])),
        "delay": draw(st.sampled_from([0, 1, 2, STEPS])),
        "size": size,
        "offset": offset,
        "actions": draw(st.recursive(leaves | st.just("box"), containers, max_leaves=4)),
        "form": draw(st.sampled_from(["flat", "parts", "nested"])),
        "place": draw(st.sampled_from(["action_mask", "avail_actions", "method"])),
        "has_list": draw(st.booleans()),
        "empties": draw(st.booleans()),
    }
    required = {
        "Single": {"agents": 1},
        "Parallel": {"turns": "together"},
        "TurnBased": {"turns": "in turn", "delay": 0},
        "Arrays": {"form": "flat", "has_list": False},
    }
    return case(f"generated.py:{api}"), args | required.get(api, {})


@settings(max_examples=60)
@given(games(), st.lists(st.integers(1, 20), min_size=1, max_size=4))
def test_every_reward_is_credited_once_and_no_masked_action_is_taken(game, cuts):
    chosen = experiment(*game)
    layout, rng = probe_env(chosen), np.random.default_rng(0)
    assert (layout.refusals, layout.notes) == ([], [])
    adapters = make_envs(chosen, range(2))
    played = [getattr(each.env, "game", each.env) for each in adapters]
    played[1].numbers = iter(range(10_000, 20_000))
    env = MultiAgentVectorEnv(adapters, layout, chosen)
    policy = layout.policies["shared"]
    collector = Collector(env, {"shared": RandomActor(policy.actions, rng)}, chosen, record=True)
    env.reset(0, 1)
    env.reset(1, 2)
    credited = []
    for steps in [*cuts, None]:
        collector.run(steps) if steps else collector.play_to_the_end()
        for rollout in collector.flush().values():
            numbers = rollout.columns["obs"][:, policy.observations.span_of("number").start]
            credited += zip(numbers.tolist(), rollout.columns["rewards"].tolist(), strict=True)
    owed = played[0].owed | played[1].owed
    assert len(credited) == len(owed)
    assert dict(credited) == pytest.approx(owed, rel=1e-6, abs=0)
    assert env.episode_stats.uncredited_rewards == 0


def last_episode(log):
    entries = []
    with log.open("rb") as file:
        while file.peek(1):
            entries.append(pickle.load(file))
    starts = [at for at, entry in enumerate(entries) if entry[0] == "reset"]
    start = next(at for at in starts[::-1] if at + STEPS < len(entries))
    return entries[start : start + 1 + STEPS]


@settings(
    max_examples=8,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
    phases=[Phase.generate],
)
@given(games(apis=["Game"]), st.booleans())
def test_training_and_every_deployment_act_alike(
    build, save, framework, tmp_path, game, has_memory
):
    for name in ("run", "export"):
        shutil.rmtree(tmp_path / name, ignore_errors=True)
    (log := tmp_path / "log").unlink(missing_ok=True)
    source, args = game
    memory = {"rnn": "gru", "lstm_use_prev_action": True, "lstm_use_prev_reward": True}
    trainer = build(
        {
            "env": {"source": source, "args": args | {"log": str(log)}},
            "model": {"fcnet_hiddens": [8]} | (memory if has_memory else {}),
            "training": {"train_batch_size": 30, "num_epochs": 1, "num_minibatches": 1},
            "evaluation": {"every": 1, "episodes": 1, "explore": False},
        },
        eager=True,
    )
    scrambled(trainer).step()
    (_, observations, infos, masks), *steps = last_episode(log)
    export(run := save(trainer), out := tmp_path / "export")
    space = action_space(args["actions"], args["size"])
    for policy in (load_policy(run), load_policy(out), run_policy.Policy(out)):
        actions = policy.act(observations, infos=masks if args["place"] == "method" else infos)
        for _, taken, step, later_masks in steps:
            assert actions.keys() == taken.keys()
            for agent, action in actions.items():
                expected = flatten(space, taken[agent])
                np.testing.assert_allclose(flatten(space, action), expected, rtol=1e-3)
            actions = policy.act(*step[:4], later_masks if args["place"] == "method" else step[4])
