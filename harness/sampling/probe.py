"""Runs an environment briefly, to learn its agents and spaces and to catch its faults early."""

import time
import tracemalloc
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from glob import has_magic
from typing import Any

import numpy as np

from harness import usercode
from harness.config import Experiment
from harness.envs import factory
from harness.envs.adapters import ALL, Agent, DictStep, EnvAdapter
from harness.envs.array_api import ArrayEnv
from harness.envs.factory import adapter_for
from harness.envs.model_settings import fit_layers
from harness.envs.serialization import space_from_json
from harness.envs.spec import AgentValidator, EnvLayout, PolicyMapping, PolicySpaces
from harness.envs.vector.env import MultiAgentVectorEnv, make_envs
from harness.envs.vector.timestep import NEXT
from harness.errors import ConfigError, EnvError
from harness.hardware.inventory import Machine
from harness.plan import MAX_ENVS
from harness.sampling.actor import RandomActor
from harness.sampling.collector import Collector
from harness.sampling.critic_inputs import with_critics
from harness.spaces.actions import ActionCodec
from harness.spaces.canonical import canonical
from harness.spaces.encoders import Encoding
from harness.spaces.masks import MaskShapeError, mask_in, read_masks
from harness.spaces.observations import ObservationCodec

DISCOVERY_STEPS = 500
SMOKE_TEST_STEPS = 30
SMOKE_TEST_SECONDS = 2.0
_LARGE_BATCH, _LONG_SMOKE_TEST = 1 << 28, 5000
"""If a batch would hold more numbers than the first, its rows are counted over the second, a
longer run of steps."""
_ALLOCATOR_NOISE = 4 << 20


def probe_env(experiment: Experiment, seed: int = 0) -> EnvLayout:
    if experiment.env.is_external:
        layout = with_critics(experiment, _declared_layout(experiment), None, seed)
        fit_layers(experiment, layout)
        return layout
    config = factory.EnvConfig(experiment.env.args)
    adapter = adapter_for(factory.make(experiment.env, config))
    with usercode.user_code_errors("The environment raised an exception."):
        try:
            layout = _make_layout(experiment, adapter, _discover(experiment, adapter, seed))
            _smoke_test_with_masks(experiment, adapter, layout, seed)
            layout = with_critics(experiment, layout, adapter, seed)
        finally:
            adapter.close()
        if (copies := experiment.resources.envs_per_runner) != "auto" and copies > MAX_ENVS:
            layout = replace(layout, env_bytes=_bytes_per_env(experiment, layout))
    fit_layers(experiment, layout)
    layout.notes.extend(
        f"env.args.{key} has not been read by the environment so far. Is it spelled right?"
        for key in sorted(config.unread)
    )
    return layout


def _discover(experiment: Experiment, adapter: EnvAdapter, seed: int) -> list[Agent]:
    """The declared agents, and those that appear until every policy has one."""
    declared = adapter.declared_agents()
    known = dict.fromkeys(declared)
    if not isinstance(adapter.env, ArrayEnv):
        mapping = PolicyMapping.of(experiment)
        open_ended = experiment.policies == "per_agent" and not declared
        for agents in _random_play(adapter, seed):
            known.update(dict.fromkeys(agents))
            seen = set(map(mapping.policy_of, known)) if mapping.patterns else set()
            if known and not open_ended and len(seen) == len(mapping.patterns):
                break
    if not known:
        raise EnvError(f"No agent had an observation in the first {DISCOVERY_STEPS} steps.")
    return list(known)


def _random_play(adapter: EnvAdapter, seed: int) -> Iterator[list[Agent]]:
    step, rng = adapter.reset(seed), np.random.default_rng(seed)
    codecs: dict[Agent, ActionCodec] = {}
    for _ in range(DISCOVERY_STEPS):
        yield list(step.observations)
        done = {a for flags in (step.terminated, step.truncated) for a in flags if flags[a]}
        acting = [agent for agent in step.observations if agent not in done]
        if ALL in done or (done and not acting and ALL not in step.terminated):
            step = adapter.reset(None)
            continue
        for agent in set(acting) - set(codecs):
            codecs[agent] = ActionCodec(_space(adapter, "action", agent))
        step = adapter.step(
            {agent: _random_action(codecs[agent], step, agent, rng) for agent in acting}
        )


def _random_action(
    codec: ActionCodec, step: DictStep, agent: Agent, rng: np.random.Generator
) -> Any:
    mask, allowed = mask_in(step.observations[agent], step.infos.get(agent)), None
    with suppress(EnvError):  # The smoke test reports a faulty mask.
        if mask is not None:
            allowed = read_masks([mask], np.ones(1, bool), codec, str)
    return codec.decode(codec.random(1, rng, allowed))[0]


def _make_layout(experiment: Experiment, adapter: EnvAdapter, agents: list[Agent]) -> EnvLayout:
    mapping = PolicyMapping.of(experiment, agents)
    members = defaultdict(list)
    for agent in agents:
        members[mapping.policy_of(agent)].append(agent)
    layout = EnvLayout(mapping, {})
    for name, patterns in mapping.patterns.items():
        if not members[name]:
            absent = (
                f"policies.{name}.agents ({', '.join(patterns)}) matches none of the agents "
                f"seen so far, such as {', '.join(map(str, agents[:5]))}."
            )
            is_whole_list = agents == adapter.declared_agents()
            if is_whole_list or adapter.space("observation", None) is None:
                raise ConfigError(absent)
            layout.notes.append(absent)
        example = members[name][0] if members[name] else None
        observation_space, action_space = (
            _space(adapter, kind, example) for kind in ("observation", "action")
        )
        _add_policy(experiment, layout, name, observation_space, action_space)
        layout.change(name, agents=tuple(map(str, members[name])))
        _add_agent_ids(experiment, layout, name, map(str, members[name]))
    validator = AgentValidator(layout)
    for agent in agents:
        validator.policy_for(agent, adapter)
    return layout


def _declared_layout(experiment: Experiment) -> EnvLayout:
    """The layout of an external environment, whose spaces are in the YAML."""
    layout = EnvLayout(PolicyMapping.of(experiment), {})
    for name in layout.mapping.patterns:
        found = []
        for key in ("observation_space", "action_space"):
            own = getattr(experiment.blocks.get(name), key, None)
            setting = f"policies.{name}.{key}" if own else f"env.{key}"
            found.append(space_from_json(own or getattr(experiment.env, key), setting))
        _add_policy(experiment, layout, name, *found)
        patterns = layout.mapping.patterns[name]
        _add_agent_ids(experiment, layout, name, () if any(map(has_magic, patterns)) else patterns)
    return layout


def _add_agent_ids(
    experiment: Experiment, layout: EnvLayout, name: str, ids: Iterable[str]
) -> None:
    if experiment.env.agent_id and name in layout.policies:
        layout.change(name, agent_ids=tuple(sorted(ids)))
        if not layout.policies[name].agent_ids:
            where = f"policies.{name}.agents" if experiment.env.is_external else "possible_agents"
            raise ConfigError(
                f"env.agent_id needs the ids of the agents of policy {name}. List them in {where}, "
                "or write env.agent_id: false."
            )


def _add_policy(
    experiment: Experiment, layout: EnvLayout, name: str, observation_space: Any, action_space: Any
) -> None:
    model, actions = experiment.settings_of(name).model, ActionCodec(action_space)
    is_fixed = name in experiment.blocks and experiment.blocks[name].fixed
    has_memory = bool(model.recurrent_layer or model.custom)
    (layout.fixed if is_fixed else layout.policies)[name] = PolicySpaces(
        ObservationCodec(observation_space, Encoding(experiment.env.scales_wide_bounds)),
        actions,
        previous_action=model.lstm_use_prev_action and has_memory,
        previous_reward=model.lstm_use_prev_reward and has_memory,
        masked=bool(experiment.env.action_mask and actions.discrete_sizes),
    )


def _space(adapter: EnvAdapter, kind: str, agent: Agent | None) -> Any:
    declared = adapter.space(kind, agent)
    if declared is None:
        raise EnvError(
            f"The environment declares no {kind} space for agent {agent}. "
            f"Set self.{kind}_space, or self.{kind}_spaces by agent id."
        )
    return canonical(declared, kind)


def _smoke_test_with_masks(
    experiment: Experiment, adapter: EnvAdapter, layout: EnvLayout, seed: int
) -> None:
    """Every policy starts with masking on. With `auto`, it stays on only if a mask is seen."""
    is_auto = experiment.env.action_mask == "auto"
    while True:
        try:
            rows_per_step, with_masks = _smoke_test(
                experiment, adapter, layout, seed, SMOKE_TEST_STEPS
            )
            break
        except MaskShapeError as error:
            if not is_auto:
                raise
            layout.notes.append(f"{error} So it is not applied. Write env.action_mask: false.")
            layout.change(error.policy, masked=False)
    for name, policy in layout.all_policies.items():
        if is_auto and policy.masked and name not in with_masks:
            layout.change(name, masked=None)
    numbers = sum(layout.policies[name].size * rows for name, rows in rows_per_step.items())
    if numbers * experiment.batch_size > _LARGE_BATCH:
        # The plan may refuse it, and agents may leave or arrive later in an episode.
        rows_per_step, _ = _smoke_test(experiment, adapter, layout, seed, _LONG_SMOKE_TEST)
    for name in layout.policies:
        layout.change(name, rows_per_step=rows_per_step.get(name, 1.0))


def _smoke_test(
    experiment: Experiment, adapter: EnvAdapter, layout: EnvLayout, seed: int, steps: int
) -> tuple[dict[str, float], set[str]]:
    """Play at random. Returns each policy's mean rows a step, and the policies that got masks."""
    rng, deadline = np.random.default_rng(seed), time.monotonic() + SMOKE_TEST_SECONDS
    vector_env = MultiAgentVectorEnv([adapter], layout, experiment)
    actors = {name: RandomActor(policy.actions, rng) for name, policy in layout.policies.items()}
    collector, rows = Collector(vector_env, actors, experiment), Counter[str]()
    vector_env.reset(0, seed)
    for _ in range(steps):
        for name, timesteps in collector.observe().items():
            rows[name] += int(np.count_nonzero(timesteps.step_types <= NEXT))
        collector.run(1)
        if time.monotonic() > deadline:
            break
    collector.observe()
    stats = vector_env.episode_stats
    return {name: n / stats.env_steps for name, n in rows.items() if n}, stats.masks_seen


def _bytes_per_env(experiment: Experiment, layout: EnvLayout, copies: int = 4) -> int:
    """tracemalloc sees Python's and NumPy's memory. Native code's shows only in resident size."""
    was_tracing, machine = tracemalloc.is_tracing(), Machine()
    tracemalloc.start()
    try:
        traced, resident = tracemalloc.get_traced_memory()[0], machine.resident_memory()
        with closing(
            MultiAgentVectorEnv(make_envs(experiment, range(copies)), layout, experiment)
        ) as vector_env:
            for index in range(copies):
                vector_env.reset(index, index)
            traced = tracemalloc.get_traced_memory()[0] - traced
            resident = machine.resident_memory() - resident - tracemalloc.get_tracemalloc_memory()
    finally:
        if not was_tracing:
            tracemalloc.stop()
    return max(traced, resident - _ALLOCATOR_NOISE, 0) // copies
