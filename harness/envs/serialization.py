"""Spaces and layouts as plain data: how YAML declares them, and how checkpoints store them."""

import math
from collections.abc import Iterable
from dataclasses import asdict, replace
from typing import Any

import numpy as np
from gymnasium import spaces

from harness.envs.layout import EnvLayout, PolicyMapping, PolicySpaces
from harness.errors import ConfigError
from harness.spaces.actions import ActionCodec, ActionEncoding
from harness.spaces.canonical import Repeated, SortedDict
from harness.spaces.encoders import Encoding
from harness.spaces.observations import ObservationCodec
from harness.spaces.structure import enclosing

MAX_NUMBERS = 10_000_000
_MAX_IN_A_LAYOUT = 2 * MAX_NUMBERS
_NONE = np.array(None)
_EXAMPLES = {
    "box": "{box: {shape: [4], low: -1, high: 1}}",
    "discrete": "{discrete: 3}",
    "multi_discrete": "{multi_discrete: [3, 2]}",
    "multi_binary": "{multi_binary: 4}",
    "dict": "{dict: {speed: {box: {shape: [1]}}}}",
    "tuple": "{tuple: [{discrete: 2}, {discrete: 3}]}",
    "repeated": "{repeated: {max_len: 8, item: {box: {shape: [2]}}}}",
}


def space_to_json(space: spaces.Space[Any]) -> dict[str, Any]:
    if isinstance(space, Repeated):
        return {"repeated": {"max_len": space.max_len, "item": space_to_json(space.child_space)}}
    if isinstance(space, spaces.Dict):
        pairs: list[Any] = [[key, space_to_json(child)] for key, child in space.spaces.items()]
        # JSON would turn a key such as 1 into text.
        return {"dict": dict(pairs) if all(isinstance(key, str) for key in space) else pairs}
    if isinstance(space, spaces.Tuple):
        return {"tuple": [space_to_json(child) for child in space.spaces]}
    if isinstance(space, spaces.Discrete):
        return {"discrete": {"n": int(space.n), "start": int(space.start)}}
    if isinstance(space, spaces.MultiDiscrete):
        counts = {"n": space.nvec.tolist(), "start": space.start.tolist()}
        return {"multi_discrete": counts | {"dtype": str(space.dtype)}}
    if isinstance(space, spaces.MultiBinary):
        return {"multi_binary": list(space.shape)}
    assert isinstance(space, spaces.Box), space
    bounds = {"low": _plain_bound(space.low), "high": _plain_bound(space.high)}
    return {"box": {"shape": list(space.shape), **bounds, "dtype": str(space.dtype)}}


def space_from_json(spec: Any, setting: str) -> spaces.Space[Any]:
    """`setting` is the path that errors name."""
    if not isinstance(spec, dict) or len(spec) != 1 or not spec.keys() <= _EXAMPLES.keys():
        raise ConfigError(
            f"{setting} must hold one of {', '.join(_EXAMPLES)}, as in {_EXAMPLES['box']}."
        )
    ((kind, body),) = spec.items()
    try:
        return _space_of(kind, body, f"{setting}.{kind}")
    except (TypeError, ValueError, AssertionError, AttributeError, OverflowError) as error:
        detail = str(error).rpartition("() ")[2].replace("keyword argument", "key")
        raise ConfigError(
            f"{setting}.{kind}: {detail}. Write, for example: {_EXAMPLES[kind]}"
        ) from None


def layout_to_json(layout: EnvLayout) -> dict[str, Any]:
    return {
        "globs": not layout.mapping.is_literal,
        "fixed_team": layout.is_fixed_team,
        "mask_key": layout.mask_key,
        "masks_in_infos": layout.masks_in_infos,
        "needs_rewards": layout.needs_rewards,
        "policies": {
            name: {
                "agents": list(layout.mapping.patterns[name]),
                "has_network": name in layout.policies,
                "observation_space": space_to_json(policy.env_observations.space),
                "action_space": space_to_json(policy.actions.space),
                "agent_action_spaces": {
                    agent: space_to_json(own.space) for agent, own in policy.agent_actions.items()
                },
                "known_agents": list(policy.agents) if policy.agent_actions else [],
                "action_encoding": asdict(policy.actions.encoding),
                "common_scale": policy.has_common_scale,
                "frame_stack": policy.frames.count if policy.frames else 1,
                "previous_action": policy.previous_action,
                "previous_reward": policy.previous_reward,
                "reward_unit": policy.reward_unit,
                "agent_ids": list(policy.agent_ids),
                "encoding": asdict(policy.observations.encoding),
                "masked": policy.masked,
                "critic_inputs": policy.critic_inputs,
            }
            for name, policy in layout.all_policies.items()
        },
    }


def layout_from_json(described: dict[str, Any]) -> EnvLayout:
    policies = described["policies"]
    patterns = {name: policy["agents"] for name, policy in policies.items()}
    mapping = PolicyMapping(patterns, is_literal=not described["globs"])
    inputs = {key: described[key] for key in ("mask_key", "masks_in_infos", "needs_rewards")}
    layout, numbers = EnvLayout(mapping, {}, **inputs), 0

    def space_of(spec: Any, name: str, frames: int = 1) -> spaces.Space[Any]:
        nonlocal numbers
        space = space_from_json(spec, name)
        if (numbers := numbers + max(1, frames) * _numbers_in(space)) > _MAX_IN_A_LAYOUT:
            raise ConfigError(f"The stored spaces hold over {_MAX_IN_A_LAYOUT:,} numbers.")
        return space

    for name, policy in policies.items():
        observed = space_of(policy["observation_space"], name, policy["frame_stack"])
        codec = ObservationCodec(observed, Encoding(**policy["encoding"]))
        encoding = ActionEncoding(**policy["action_encoding"])
        actions = ActionCodec(space_of(policy["action_space"], name), encoding=encoding)
        (layout.policies if policy["has_network"] else layout.fixed)[name] = PolicySpaces(
            codec,
            actions,
            agents=tuple(policy["known_agents"]),
            reward_unit=policy["reward_unit"],
            previous_action=policy["previous_action"],
            previous_reward=policy["previous_reward"],
            masked=policy["masked"],
            critic_inputs=policy["critic_inputs"],
            agent_ids=tuple(policy["agent_ids"]),
            has_common_scale=policy["common_scale"],
            agent_actions={
                agent: actions.for_bounds(space_of(space, agent))
                for agent, space in policy["agent_action_spaces"].items()
            },
        ).observing(codec, policy["frame_stack"], layout.mask_key)
    return layout


def keep_trained_scales(
    layout: EnvLayout, name: str, stored: dict[str, Any], *, of_actions: bool = False
) -> list[str]:
    """Scale a policy's inputs and actions as it was trained to, though its bounds have changed.

    A deployed policy knows no other bounds. Returns a warning if its actions are now cut off.
    """
    policy = replace(layout.policies[name], reward_unit=stored["reward_unit"])
    if (scale := stored["action_encoding"]["scale"]) != policy.actions.encoding.scale:
        policy = policy.with_actions_encoded(scale=scale)
    observed, acted = (
        space_from_json(stored[f"{k}_space"], name) for k in ("observation", "action")
    )
    now = policy.env_observations
    encoding = Encoding(**stored["encoding"])
    is_changed = stored["observation_space"] != space_to_json(now.space)
    is_changed |= encoding.keeps_flags != now.encoding.keeps_flags
    if is_changed and enclosing(observed, now.space) is not None:
        frames = policy.frames.count if policy.frames else 1
        policy = policy.observing(ObservationCodec(observed, encoding), frames, layout.mask_key)
    layout.policies[name] = policy
    # Where agents have unlike bounds, each was trained to act in proportion to its own.
    is_own_scale = stored["agent_action_spaces"] or policy.agent_actions
    allowed = policy.actions.space
    if not of_actions or is_own_scale or stored["action_space"] == space_to_json(allowed):
        return []
    if not policy.actions.fits(ActionCodec(acted)):
        return []
    given = policy.given_spaces | {"action"}
    layout.change(name, actions=policy.actions.for_bounds(acted, allowed), given_spaces=given)
    if enclosing(acted, allowed) == allowed:
        return []
    return [
        f"Policy {name} was trained to act in {acted}, and its actions are cut off at {allowed}."
    ]


def check_compatible(stored: dict[str, Any], name: str, policy: PolicySpaces) -> list[str]:
    """Raise if a policy's input or output sizes have changed since it was trained.

    Returns a warning for each space that has changed in some other way.
    """
    observation_space, action_space = (
        space_from_json(stored[key], name) for key in ("observation_space", "action_space")
    )
    actions, notes = ActionCodec(action_space), []
    for kind, trained_on, current, fits in (
        (
            "observation",
            observation_space,
            policy.env_observations.space,
            ObservationCodec(observation_space).size == policy.env_observations.size,
        ),
        (
            "action",
            action_space,
            policy.actions.space,
            (actions.discrete_sizes, actions.continuous_size)
            == (policy.actions.discrete_sizes, policy.actions.continuous_size),
        ),
    ):
        text = f"Policy {name} was trained on the {kind} space {trained_on}, and now has {current}."
        if not fits:
            raise ConfigError(f"{text} Its weights would not fit. Check env.source and env.args.")
        if space_to_json(trained_on) != space_to_json(current):
            notes.append(f"{text} The sizes agree, but the numbers may mean something else.")
    if (ids := tuple(stored["agent_ids"])) != policy.agent_ids:
        was, now = (f"{', '.join(each):.200}" or "none" for each in (ids, policy.agent_ids))
        raise ConfigError(
            f"Policy {name} was trained with the agent ids {was}, and would now get {now}. Check "
            "env.agent_id and env.args."
        )
    if stored["critic_inputs"] != policy.critic_inputs:
        raise ConfigError(
            f"The central critic of policy {name} was trained on {stored['critic_inputs']} "
            f"numbers, and would now get {policy.critic_inputs}. Check env.args. With "
            "env.global_state: mean from the start, the number of agents may change."
        )
    return notes


def _space_of(kind: str, body: Any, setting: str) -> spaces.Space[Any]:
    if kind == "dict":
        if not (fields := dict(body)):
            raise ValueError("it is empty")
        parts = (space_from_json(each, f"{setting}.{key}") for key, each in fields.items())
        return SortedDict(dict(zip(fields, _within_limit(parts), strict=True)))
    if kind == "tuple":
        if not isinstance(body, list) or not body:
            raise ValueError("it must be a list of spaces")
        parts = (space_from_json(each, f"{setting}.{i}") for i, each in enumerate(body))
        return spaces.Tuple(_within_limit(parts))
    if kind == "repeated":
        return _repeated(setting, **body)
    if kind == "box":
        return _box(**body)
    if kind == "multi_binary":
        shape = _counts(body).ravel().tolist()
        return spaces.MultiBinary(shape[0] if len(shape) == 1 else shape)
    choices = _discrete if kind == "discrete" else _multi_discrete
    return choices(**body) if isinstance(body, dict) else choices(body)


def _numbers_in(space: spaces.Space[Any]) -> int:
    if isinstance(space, Repeated):
        return space.max_len * (1 + _numbers_in(space.child_space))
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return sum(map(_numbers_in, space.values() if isinstance(space, spaces.Dict) else space))
    return int(spaces.flatdim(space))


def _within_limit(parts: Iterable[spaces.Space[Any]]) -> list[spaces.Space[Any]]:
    """Stops at the part that is too much, before the later ones take their memory."""
    made, total = [], 0
    for part in parts:
        made.append(part)
        if (total := total + _numbers_in(part)) > MAX_NUMBERS:
            raise ValueError(f"it holds over {MAX_NUMBERS:,} numbers")
    return made


def _counts(given: Any) -> np.ndarray:
    counts = np.array(given)
    if counts.dtype.kind != "i" or not counts.size or not (counts > 0).all():
        raise ValueError(f"{given!r:.40} is not made of whole numbers from 1 up")
    if counts.sum(dtype=np.float64) > MAX_NUMBERS:
        raise ValueError(f"it is larger than {MAX_NUMBERS:,}")
    return counts


def _discrete(n: Any, start: int = 0) -> spaces.Space[Any]:
    return spaces.Discrete(_counts(n).item(), start=start)


def _multi_discrete(n: Any, start: Any = None, dtype: Any = "int64") -> spaces.Space[Any]:
    return spaces.MultiDiscrete(np.atleast_1d(_counts(n)), dtype, start=start)


def _repeated(setting: str, /, max_len: Any, item: Any) -> Repeated:
    space = Repeated(space_from_json(item, f"{setting}.item"), _counts(max_len).item())
    if _numbers_in(space) > MAX_NUMBERS:
        raise ValueError(f"it holds over {MAX_NUMBERS:,} numbers")
    return space


def _box(
    shape: Any = None, low: Any = None, high: Any = None, dtype: Any = "float32"
) -> spaces.Box:
    if shape is None:
        shape = np.shape(low) or np.shape(high) or None
    if shape is None:
        raise ValueError("it needs a shape")
    sides = tuple(_counts(shape).ravel().tolist()) if np.size(shape) else ()
    if math.prod(sides) > MAX_NUMBERS:
        raise ValueError(f"it holds over {MAX_NUMBERS:,} numbers")
    is_integer = np.dtype(dtype).kind in "iu"
    limits = (np.iinfo(dtype).min, np.iinfo(dtype).max) if is_integer else (-np.inf, np.inf)
    low, high = (
        np.broadcast_to(np.where(np.equal(bound, _NONE), limit, bound).astype(dtype), sides)
        for bound, limit in zip((low, high), limits, strict=True)
    )
    return spaces.Box(low, high, sides, dtype)


def _plain_bound(bound: np.ndarray) -> Any:
    """One number if all are the same, and None for infinity, which JSON lacks."""
    plain = np.where(np.isfinite(bound), bound.astype(object), _NONE)
    return plain.flat[0] if bound.size and (bound == bound.flat[0]).all() else plain.tolist()
