"""Runs an environment briefly, to learn its agents and spaces and to catch its faults early."""

import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from harness import usercode
from harness.config import Experiment
from harness.envs import sources
from harness.envs.actions import ActionCodec
from harness.envs.arena import Arena
from harness.envs.arrivals import NEXT, Orders
from harness.envs.dialects import ALL, Agent, Dialect, dialect_of
from harness.envs.layout import Admission, Layout, Mapping, PolicyLayout
from harness.envs.observations import ObservationCodec
from harness.envs.protocol import ArrayEnv
from harness.envs.spaces import canonical
from harness.errors import ConfigError, EnvError

DISCOVERY_STEPS = 500
REHEARSAL_STEPS = 30
REHEARSAL_SECONDS = 2.0


def survey(experiment: Experiment, seed: int = 0) -> Layout:
    config = sources.EnvConfig(experiment.env.args)
    dialect = dialect_of(sources.make(experiment.env, config))
    with usercode.blamed_on("The environment raised an exception."):
        try:
            layout = _lay_out(experiment, dialect, _discover(experiment, dialect, seed))
            _rehearse(Arena([dialect], layout, experiment), seed)
        finally:
            dialect.close()
    _refuse_unused_layers(experiment, layout)
    layout.notes.extend(
        f"env.args.{key} has not been read by the environment so far. Is it spelled right?"
        for key in sorted(config.unread)
    )
    return layout


def _discover(experiment: Experiment, dialect: Dialect, seed: int) -> list[Agent]:
    """The declared agents, and those that appear until every policy has one."""
    declared = dialect.declared_agents()
    known = dict.fromkeys(declared)
    if not isinstance(dialect.env, ArrayEnv):
        mapping = Mapping(experiment)
        open_ended = experiment.policies == "per_agent" and not declared
        for agents in _random_play(dialect, seed):
            known.update(dict.fromkeys(agents))
            seen = set(map(mapping.policy_of, known)) if mapping.patterns else set()
            if known and not open_ended and len(seen) == len(mapping.patterns):
                break
    if not known:
        raise EnvError(f"No agent had an observation in the first {DISCOVERY_STEPS} steps.")
    return list(known)


def _random_play(dialect: Dialect, seed: int) -> Iterator[list[Agent]]:
    step, rng = dialect.reset(seed), np.random.default_rng(seed)
    codecs: dict[Agent, ActionCodec] = {}
    for _ in range(DISCOVERY_STEPS):
        yield list(step.observations)
        done = {a for flags in (step.terminated, step.truncated) for a in flags if flags[a]}
        acting = [agent for agent in step.observations if agent not in done]
        if ALL in done or (done and not acting and ALL not in step.terminated):
            step = dialect.reset(None)
            continue
        for agent in set(acting) - set(codecs):
            codecs[agent] = ActionCodec(_space(dialect, "action", agent))
        step = dialect.step({a: codecs[a].decode(codecs[a].random(1, rng))[0] for a in acting})


def _lay_out(experiment: Experiment, dialect: Dialect, agents: list[Agent]) -> Layout:
    mapping = Mapping(experiment, agents)
    members = defaultdict(list)
    for agent in agents:
        members[mapping.policy_of(agent)].append(agent)
    layout = Layout(mapping, {})
    for name, patterns in mapping.patterns.items():
        if not members[name]:
            absent = (
                f"policies.{name}.agents ({', '.join(patterns)}) matches none of the agents "
                f"seen so far, such as {', '.join(map(str, agents[:5]))}."
            )
            is_whole_list = agents == dialect.declared_agents()
            if is_whole_list or dialect.space("observation", None) is None:
                raise ConfigError(absent)
            layout.notes.append(absent)
        example = members[name][0] if members[name] else None
        model = experiment.settings_of(name).model
        layout.policies[name] = PolicyLayout(
            ObservationCodec(_space(dialect, "observation", example)),
            ActionCodec(_space(dialect, "action", example)),
            previous_action=model.lstm_use_prev_action and bool(model.use_lstm or model.custom),
            previous_reward=model.lstm_use_prev_reward and bool(model.use_lstm or model.custom),
            agents=tuple(map(str, members[name])),
        )
    admission = Admission(layout)
    for agent in agents:
        admission.admit(agent, dialect)
    return layout


def _space(dialect: Dialect, kind: str, agent: Agent | None) -> Any:
    declared = dialect.space(kind, agent)
    if declared is None:
        raise EnvError(
            f"The environment declares no {kind} space for agent {agent}. "
            f"Set self.{kind}_space, or self.{kind}_spaces by agent id."
        )
    return canonical(declared, kind)


def _rehearse(arena: Arena, seed: int) -> None:
    rng, deadline = np.random.default_rng(seed), time.monotonic() + REHEARSAL_SECONDS
    arena.reset(0, seed)
    for _ in range(REHEARSAL_STEPS):
        orders = {}
        for name, arrivals in arena.take().items():
            if len(slots := arrivals.slots[arrivals.kinds <= NEXT]):
                orders[name] = Orders(
                    slots, arena.layout.policies[name].actions.random(len(slots), rng)
                )
        if arena.step([0], orders):
            arena.reset(0)
        if time.monotonic() > deadline:
            break
    arena.take()


def _refuse_unused_layers(experiment: Experiment, layout: Layout) -> None:
    """Some model settings apply only to certain spaces, which are known only now."""

    def applies(key: str, name: str) -> bool:
        policy = layout.policies[name]
        has_part = policy.actions.reals if key == "free_log_std" else policy.observations.images
        return bool(has_part or experiment.settings_of(name).model.custom)

    blocks = [("model", experiment.model, list(layout.policies))]
    blocks += [(f"policies.{n}.model", block.model, [n]) for n, block in experiment.blocks.items()]
    for path, model, names in blocks:
        for key in ("conv_filters", "conv_activation", "free_log_std"):
            changed = getattr(model, key) != type(model).model_fields[key].default
            if changed and not any(applies(key, name) for name in names):
                lack = (
                    "no action is a Box" if key == "free_log_std" else "no observation is an image"
                )
                raise ConfigError(f"{path}.{key} would be ignored: {lack}.")
