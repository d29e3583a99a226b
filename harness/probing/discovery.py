"""Finds an environment's agents and their spaces, and makes each policy's layout from them."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from glob import has_magic
from typing import Any

import numpy as np

from harness.config import Experiment
from harness.envs.adapters import ALL, Agent, ArrayEnv, DictStep, EnvAdapter
from harness.envs.batched.adapter import OneWorldAdapter
from harness.envs.layout import EnvLayout, PolicyMapping, PolicySpaces, spaces_differ
from harness.errors import ConfigError, EnvError
from harness.probing.masks import has_flags
from harness.spaces.actions import ActionCodec, ActionEncoding, mask_fields
from harness.spaces.canonical import canonical
from harness.spaces.encoders import Encoding
from harness.spaces.json_form import space_from_json
from harness.spaces.masks import MASK, USUAL_KEYS, mask_in, may_be_indices, read_masks
from harness.spaces.observations import ObservationCodec
from harness.spaces.structure import Space, children, enclosing

DISCOVERY_STEPS = 500
KINDS = ("observation", "action")


@dataclass
class Discovered:
    """What one variant of the environment showed."""

    setting: str
    """The setting that gives it its arguments."""
    agents: list[Agent]
    is_whole_list: bool
    """Whether it declares all of those agents, and so is taken to have no others."""
    spaces: dict[tuple[str, Agent | None], Space] = field(default_factory=dict)
    """By kind and agent. The agent None has the space that is for any agent."""
    mask_key: str = MASK
    mask_method: str | None = None


def discover(experiment: Experiment, adapter: EnvAdapter, setting: str) -> Discovered:
    """The declared agents, and those that appear until every policy has one."""
    declared, mapping = adapter.declared_agents(), PolicyMapping.of(experiment)
    known = dict.fromkeys(declared)
    masks: tuple[str, str | None] = experiment.env.mask_key, None
    if not isinstance(adapter.env, ArrayEnv):
        first = adapter.reset(0)
        masks = _where_masks_are(experiment, adapter, first)
        open_ended = experiment.policies == "per_agent" and not declared
        for agents in _random_play(experiment, adapter, first, *masks):
            known.update(dict.fromkeys(agents))
            seen = set(map(mapping.policy_of, known)) if mapping.patterns else set()
            if known and not open_ended and len(seen) == len(mapping.patterns):
                break
    if not known:
        raise EnvError(f"No agent had an observation in the first {DISCOVERY_STEPS} steps.")
    found = Discovered(setting, list(known), list(known) == declared, {}, *masks)
    seen = set(map(mapping.policy_of, known)) if mapping.patterns else set()
    expects_more = len(seen) < len(mapping.patterns) and not found.is_whole_list
    for kind in KINDS:
        last: Any = None
        converted: Any = None
        for agent in [*known, None] if expects_more else known:
            is_given = agent is not None and _given_to_agent(experiment, kind, agent) is not None
            if not is_given and (space := adapter.space(kind, agent)) is not None:
                last, converted = space, converted if space is last else canonical(space, kind)
                found.spaces[kind, agent] = converted
    return found


def refuse_changed_spaces(variants: Sequence[Discovered]) -> None:
    first: dict[tuple[str, Agent | None], tuple[str, Space]] = {}
    for variant in variants if len(variants) > 1 else ():
        for (kind, agent), space in variant.spaces.items():
            setting, earlier = first.setdefault((kind, agent), (variant.setting, space))
            if space is not earlier and space != earlier:
                raise ConfigError(
                    f"{variant.setting} changes the {kind} space of agent {agent}, and a policy "
                    f"has one:\n  {space}\n  {earlier} with {setting}\nDeclare the largest space "
                    "for all arguments, and pad the smaller observations."
                )


def unlike_mask_orders(layout: EnvLayout, found: Discovered) -> Iterator[str]:
    """A refusal for each policy whose agents' masks would be read in different orders."""
    actions = {str(agent): each for (kind, agent), each in found.spaces.items() if kind == "action"}
    for name, policy in layout.policies.items():
        own = {id(each): each for each in map(actions.get, policy.agents) if each is not None}
        if policy.masked and len({repr(mask_fields(each)) for each in own.values()}) > 1:
            yield (
                f"The agents of policy {name} have the fields of their action spaces in unlike "
                "orders, and so their masks. Declare them in one order."
            )


def make_layout(experiment: Experiment, variants: Sequence[Discovered]) -> EnvLayout:
    """A layout for the agents of all those variants."""
    agents = list(dict.fromkeys(agent for each in variants for agent in each.agents))
    declared = {key: space for each in variants for key, space in each.spaces.items()}
    mapping, members = PolicyMapping.of(experiment, agents), defaultdict(list)
    for agent in agents:
        members[mapping.policy_of(agent)].append(agent)
    masks = next((each for each in variants if each.mask_key != MASK or each.mask_method), None)
    masks = masks or variants[0]
    layout = EnvLayout(mapping, {}, mask_key=masks.mask_key, mask_method=masks.mask_method)
    for name, patterns in mapping.patterns.items():
        given = {kind: _given(experiment, kind, name) for kind in KINDS}
        if not members[name]:
            absent = (
                f"policies.{name}.agents ({', '.join(patterns)}) matches none of the agents "
                f"seen so far, such as {', '.join(map(str, agents[:5]))}."
            )
            has_space = given["observation"] is not None or ("observation", None) in declared
            if all(each.is_whole_list for each in variants) or not has_space:
                raise ConfigError(absent)
            layout.notes.append(absent)
        observations, actions = (
            dict[Agent | None, Space]({None: space})
            if (space := given[kind]) is not None
            else _declared(declared, kind, members[name] or [None])
            for kind in KINDS
        )
        codec, own_actions = _action_codecs(experiment, name, actions)
        common = _common_space(name, observations)
        _add_policy(experiment, layout, name, common, codec)
        layout.change(
            name,
            agents=tuple(map(str, members[name])),
            agent_actions=own_actions,
            has_common_scale=common is not next(iter(observations.values())),
            given_spaces=frozenset(kind for kind in KINDS if given[kind] is not None),
        )
        _add_agent_ids(experiment, layout, name, map(str, members[name]))
    return layout


def declared_layout(experiment: Experiment) -> EnvLayout:
    """The layout of an external environment, whose spaces are in the YAML."""
    mapping, key = PolicyMapping.of(experiment), experiment.env.mask_key
    if key == MASK and not experiment.env.is_lenient:
        given = (_given(experiment, "observation", name) for name in mapping.patterns)
        fields = {field for space in given if space is not None for field in children(space)}
        key = next(filter(fields.__contains__, USUAL_KEYS), MASK)
    layout = EnvLayout(mapping, {}, mask_key=key)
    for name, patterns in layout.mapping.patterns.items():
        observations, actions = (_given(experiment, kind, name) for kind in KINDS)
        assert observations is not None and actions is not None
        _add_policy(experiment, layout, name, observations, _action_codec(experiment, actions))
        _add_agent_ids(experiment, layout, name, () if any(map(has_magic, patterns)) else patterns)
    return layout


def _where_masks_are(
    experiment: Experiment, adapter: EnvAdapter, first: DictStep
) -> tuple[str, str | None]:
    """Their key, and the method that gives them if the first step has none."""
    env = experiment.env
    if env.mask_key != MASK or not env.action_mask or env.is_lenient:
        return env.mask_key, None
    for key in USUAL_KEYS:
        for agent, observation in first.observations.items():
            mask = mask_in(observation, first.infos.get(agent), key)
            if isinstance(mask, Collection) and not may_be_indices(key, mask):
                return key, None
    agents = list(first.observations)
    if isinstance(adapter, OneWorldAdapter) or not (method := adapter.mask_method(agents)):
        return MASK, None
    if not any(ActionCodec(_action_space(experiment, adapter, a)).discrete_sizes for a in agents):
        return MASK, None
    if any(may_be_indices(method, mask) for mask in adapter.masks_from(method, agents).values()):
        raise EnvError(
            f"{method}() gives numbers that may be indices. Put a flag for each option in the "
            "info, as action_mask, or write env.action_mask: false."
        )
    return MASK, method


def _random_play(
    experiment: Experiment,
    adapter: EnvAdapter,
    step: DictStep,
    mask_key: str,
    mask_method: str | None,
) -> Iterator[list[Agent]]:
    rng = np.random.default_rng(0)
    codecs: dict[Agent, ActionCodec] = {}
    for _ in range(DISCOVERY_STEPS):
        yield list(step.observations)
        done = {a for flags in (step.terminated, step.truncated) for a in flags if flags[a]}
        acting = [agent for agent in step.observations if agent not in done]
        if ALL in done or (done and not acting and ALL not in step.terminated):
            step = adapter.reset(None)
            continue
        actions, masks = {}, adapter.masks_from(mask_method, acting) if mask_method else {}
        for agent in acting:
            if agent not in codecs:
                codecs[agent] = _action_codec(experiment, _action_space(experiment, adapter, agent))
                if codecs[agent].encoding.scale == "bounds":  # Huge ones may mean no limit.
                    codecs[agent] = codecs[agent].encoded(scale=1.0)
            observation, info = step.observations[agent], step.infos.get(agent)
            mask = masks.get(agent, mask_in(observation, info, mask_key))
            actions[agent] = _random_action(codecs[agent], mask, rng)
        step = adapter.step(actions)


def _random_action(codec: ActionCodec, mask: Any, rng: np.random.Generator) -> Any:
    allowed = None
    with suppress(EnvError):  # The smoke test reports a faulty mask.
        if mask is not None:
            allowed = read_masks([mask], np.ones(1, bool), codec, str)
    return codec.decode(codec.random(1, rng, allowed))[0]


def _action_space(experiment: Experiment, adapter: EnvAdapter, agent: Agent) -> Space:
    if (given := _given_to_agent(experiment, "action", agent)) is not None:
        return given
    if (declared := adapter.space("action", agent)) is None:
        raise _undeclared("action", agent)
    return canonical(declared, "action")


def _given(experiment: Experiment, kind: str, policy: str) -> Space | None:
    """The space that the YAML gives a policy."""
    key = f"{kind}_space"
    if own := getattr(experiment.blocks.get(policy), key, None):
        return space_from_json(own, f"policies.{policy}.{key}")
    common = getattr(experiment.env, key)
    return space_from_json(common, f"env.{key}") if common else None


def _given_to_agent(experiment: Experiment, kind: str, agent: Agent) -> Space | None:
    policy = PolicyMapping.of(experiment).policy_of(agent) if experiment.blocks else ""
    return _given(experiment, kind, policy)


def _declared(
    declared: dict[tuple[str, Agent | None], Space], kind: str, agents: Sequence[Agent | None]
) -> dict[Agent | None, Space]:
    if (kind, agents[0]) not in declared:
        raise _undeclared(kind, agents[0])
    return {agent: declared[kind, agent] for agent in agents if (kind, agent) in declared}


def _undeclared(kind: str, agent: Agent | None) -> EnvError:
    example = "{discrete: 2}" if kind == "action" else "{box: {shape: [4]}}"
    return EnvError(
        f"The environment declares no {kind} space for agent {agent}. Set self.{kind}_space, or "
        f"self.{kind}_spaces by agent id. Or write it under env, or in the policy's block: "
        f"{kind}_space: {example}"
    )


def _common_space(policy: str, by_agent: dict[Agent | None, Space]) -> Space:
    """One scale for all of a policy's agents, so that equal values look equal to it."""
    (first, common), *others = by_agent.items()
    for agent, space in others:
        if space is not by_agent[first] and space != common:
            if (both := enclosing(common, space)) is None:
                raise spaces_differ("observation", policy, (agent, first), (space, by_agent[first]))
            common = both
    return common


def _action_codec(experiment: Experiment, space: Space) -> ActionCodec:
    if experiment.env.is_lenient:
        fields = mask_fields(space, is_sorted=True)
        return ActionCodec(space, encoding=ActionEncoding(None, fields, masks_are_flags=False))
    scale = experiment.env.action_scale
    return ActionCodec(space, encoding=ActionEncoding("bounds" if scale == "auto" else scale))


def _action_codecs(
    experiment: Experiment, policy: str, by_agent: dict[Agent | None, Space]
) -> tuple[ActionCodec, dict[str, ActionCodec]]:
    """The first agent's codec, and that of each agent with other bounds."""
    (first, common), *others = by_agent.items()
    codec, own = _action_codec(experiment, common), {}
    for agent, space in others:
        if space is not common and space != common:
            own[str(agent)] = codec.for_bounds(space)
            if not codec.fits(own[str(agent)]):
                raise spaces_differ("action", policy, (agent, first), (space, common))
    return codec, own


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
    experiment: Experiment, layout: EnvLayout, name: str, observations: Space, actions: ActionCodec
) -> None:
    model, env = experiment.settings_of(name).model, experiment.env
    is_fixed = name in experiment.blocks and experiment.blocks[name].fixed
    has_memory = bool(model.rnn or model.custom)
    encoding = Encoding(env.scales_wide_bounds, is_raw=model.is_raw and not is_fixed)
    if model.custom and not (is_fixed or env.is_lenient):
        encoding = replace(encoding, keeps_flags=has_flags(observations, layout.mask_key))
    codec = ObservationCodec(observations, encoding)
    (layout.fixed if is_fixed else layout.policies)[name] = PolicySpaces(
        codec,
        actions,
        previous_action=model.lstm_use_prev_action and has_memory,
        previous_reward=model.lstm_use_prev_reward and has_memory,
        masked=bool(env.action_mask and actions.discrete_sizes),
    ).observing(codec, 1 if is_fixed else env.frame_stack, layout.mask_key)
