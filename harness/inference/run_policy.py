"""Runs an export. It needs only NumPy and onnxruntime, and every export holds a copy.

from run_policy import Policy

policy = Policy("path/to/export")
actions = policy.act(observations)  # both by agent id; policy.reset() between episodes
"""

import json
import os
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np

FORMAT = 5
WIDE_BOUNDS = 1000.0
Space = dict[str, Any]


def open_graph(path: Path) -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    # Folding would run a graph's constant parts as it is opened, whatever their size.
    return onnxruntime.InferenceSession(
        str(path), options, ["CPUExecutionProvider"], disabled_optimizers=["ConstantFolding"]
    )


def run_graph(graph: Any, rows: np.ndarray, state: Any) -> list[np.ndarray]:
    """The logits, then the new state."""
    inputs = {"rows": rows} | {f"state_in_{n}": part for n, part in enumerate(state)}
    outputs = ["logits", *(f"state_out_{n}" for n in range(len(state)))]
    return list(graph.run(outputs, {each.name: inputs[each.name] for each in graph.get_inputs()}))


def encode(space: Space, value: Any, encoding: dict[str, bool]) -> np.ndarray:
    """Encode an observation as a flat array, which is the first part of a network's input."""
    ((kind, body),) = space.items()
    if kind in ("dict", "tuple"):
        return np.concatenate(
            [encode(child, value[key], encoding) for key, child in _children(kind, body)]
        )
    if kind == "repeated":
        places = np.zeros((body["max_len"], 1 + _size(body["item"])))
        for place, item in enumerate(value):
            places[place] = [1, *encode(body["item"], item, encoding)]
        return places.ravel()
    if kind == "multi_binary":
        return np.reshape(value, body).ravel()
    if kind == "box":
        low, high = _bounds(body)
        is_scaled = (low > -1e9) & (high < 1e9) & (high > low) & (not encoding.get("is_raw"))
        is_scaled &= (high <= low + WIDE_BOUNDS) | encoding.get("scales_wide_bounds", True)
        is_scaled &= ~((low == 0) & (high == 1) & encoding.get("keeps_flags", False))
        low, high = np.where(is_scaled, low, -1), np.where(is_scaled, high, 1)
        return np.ravel((np.reshape(value, body["shape"]) - (high + low) / 2) * (2 / (high - low)))
    picks = np.ravel(value) - np.ravel(body["start"])
    one_hot = [
        np.arange(count) == pick for count, pick in zip(np.ravel(body["n"]), picks, strict=True)
    ]
    if not all(map(np.any, one_hot)):
        raise ValueError(f"{value} is not in {space}")
    return np.concatenate(one_hot)


def decode(space: Space, picks: Iterator[int], reals: Iterator[float], scale: Any) -> Any:
    """The environment's action, from each discrete part's index and each real number in [-1, 1]."""
    ((kind, body),) = space.items()
    if kind in ("dict", "tuple"):
        parts = {key: decode(child, picks, reals, scale) for key, child in _children(kind, body)}
        return parts if kind == "dict" else tuple(parts.values())
    if kind == "box" and np.dtype(body["dtype"]).kind == "f":
        centre, radius = _action_scale(body, scale)
        values = centre + radius * _take(reals, body["shape"])
        return np.clip(values, *_bounds(body)).astype(body["dtype"])
    if kind == "box":
        return (_bounds(body)[0] + _take(picks, body["shape"])).astype(body["dtype"])
    if kind == "multi_binary":
        return _take(picks, body).astype(np.int8)
    return (_take(picks, np.shape(body["n"])) + body["start"]).astype(body.get("dtype", "int64"))[
        ()
    ]


class Policy:
    """Acts as it was scored. With `explore` it samples if True, and is greedy if False."""

    def __init__(
        self,
        folder: str | os.PathLike[str] = Path(__file__).parent,
        *,
        explore: bool | None = None,
        seed: int | None = None,
    ) -> None:
        self._rng, self._explore = np.random.default_rng(seed), explore
        self._export = json.loads(Path(folder, "policy.json").read_text(encoding="utf-8"))
        if self._export["format"] > FORMAT:
            raise ValueError("The export is newer than this file. Use the copy that came with it.")
        self._policies = {n: p for n, p in self._export["policies"].items() if p["has_network"]}
        self._graphs = {n: open_graph(Path(folder, p["onnx"])) for n, p in self._policies.items()}
        self.reset()

    def reset(self) -> None:
        self._agents: dict[Any, dict[str, Any]] = {}
        """For each active agent: its recurrent state, frames, last action and reward since."""
        self._is_first = True

    def act(
        self,
        observations: Any,
        rewards: Any = None,
        terminated: Any = None,
        truncated: Any = None,
        infos: Any = None,
    ) -> dict[Any, Any]:
        """The arguments are what `step()` returns. Masks and rewards that it reads are required."""
        done = {a for flags in (terminated or {}, truncated or {}) for a in flags if flags[a]}
        acting = [agent for agent in observations if not done & {agent, "__all__"}]
        masks = [self._mask(agent, observations[agent], infos) for agent in acting]
        reads_rewards = (self._policies[self._policy_of(str(a))]["previous_reward"] for a in acting)
        lacks_rewards = rewards is None and not self._is_first and self._export.get("needs_rewards")
        if lacks_rewards and any(reads_rewards):
            raise ValueError("The policy reads its previous reward. Pass the rewards too.")
        self._agents = {a: each for a, each in self._agents.items() if not done & {a, "__all__"}}
        self._is_first = "__all__" in done
        for agent in self._agents.keys() & (rewards or {}).keys():
            self._agents[agent]["reward"] += float(rewards[agent])
        return {
            agent: self._act(agent, observations[agent], mask)
            for agent, mask in zip(acting, masks, strict=True)
        }

    __call__ = act

    def _mask(self, agent: Any, observation: Any, infos: Any) -> np.ndarray | None:
        """A flag for each option, in the order of the logits."""
        policy = self._policies[self._policy_of(str(agent))]
        if policy["masked"] is False:
            return None
        key = self._export.get("mask_key", "action_mask")
        masks = (_at(each, key) for each in (observation, (infos or {}).get(agent)))
        if (mask := next((each for each in masks if each is not None), None)) is None:
            need = self._export.get("masks_in_infos", {}).get(
                "first" if self._is_first else "later"
            )
            if (need == "always" and policy["masked"]) or (need and infos is None):
                raise ValueError(
                    f"Agent {agent}: the policy was trained with masks, and has been given none. "
                    f"Pass the infos too, as in infos={{{agent!r}: {{{key!r}: MASK}}}}."
                )
            return None
        encoding, options = policy.get("action_encoding", {}), sum(policy["choices"])
        is_strict = encoding.get("masks_are_flags", False)
        values = _mask_values(mask, encoding.get("mask_fields", options), is_strict)
        is_flags = np.isin(values, (0, 1)).all() or not is_strict
        if len(values) != options or not is_flags:
            raise ValueError(f"Agent {agent}: {key} is {mask!r:.60}, not {options} flags.")
        return values.astype(bool)

    def _act(self, agent: Any, observation: Any, mask: np.ndarray | None) -> Any:
        name = self._policy_of(str(agent))
        policy = self._policies[name]
        if (known := policy.get("known_agents")) and str(agent) not in known:
            raise ValueError(f"Agent {agent} was not seen in training: its bounds are not known.")
        choices, reals = policy["choices"], policy["reals"]
        memory = self._agents.get(agent) or {
            "state": [np.array([part], np.float32) for part in policy["initial_state"]],
            "action": np.zeros(sum(choices) + reals),
            "reward": 0.0,
            "frames": [],
        }
        row = self.row(
            name, observation, memory["action"], memory["reward"], agent, memory["frames"]
        )
        logits, *state = run_graph(self._graphs[name], row[None], memory["state"])
        scores, means, log_stds = np.split(logits[0], [sum(choices), sum(choices) + reals])
        samples = not policy.get("greedy", True) if self._explore is None else self._explore
        if samples:  # The largest score after Gumbel noise is a sample of the softmax.
            scores = scores + self._rng.gumbel(size=len(scores))
            means = means + np.exp(np.clip(log_stds, -20, 20)) * self._rng.standard_normal(reals)
        if mask is not None:
            scores = np.where(mask, scores, -np.inf)
        each_choice = np.split(scores, np.cumsum(choices))[:-1] if choices else []
        if any(np.isinf(options).all() for options in each_choice):
            raise ValueError(f"Agent {agent}: action_mask allows nothing.")
        picks = [int(options.argmax()) for options in each_choice]
        one_hot = [np.arange(count) == pick for count, pick in zip(choices, picks, strict=True)]
        action = np.concatenate([*one_hot, np.clip(means, -1, 1)])
        self._agents[agent] = memory | {"state": state, "action": action, "reward": 0.0}
        space = policy.get("agent_action_spaces", {}).get(str(agent), policy["action_space"])
        scale = policy.get("action_encoding", {}).get("scale")
        return decode(space, iter(picks), iter(means), scale)

    def row(
        self,
        name: str,
        observation: Any,
        action: np.ndarray,
        reward: float,
        agent: Any = None,
        frames: list[np.ndarray] | None = None,
    ) -> np.ndarray:
        """A graph's input: the observation, then any previous action and reward, and agent id.

        `frames` holds the agent's earlier observations for a frame stack, and gains this one.
        """
        policy, limit = self._policies[name], self._export["clip_rewards"] or np.inf
        parts = [encode(policy["observation_space"], observation, policy.get("encoding", {}))]
        if columns := policy.get("frame_columns"):
            frames = [] if frames is None else frames
            frames[:] = [*frames[1:], parts[0]] if frames else parts * policy["frame_stack"]
            parts[0] = np.concatenate(frames)[columns]
        if scale := policy["normalizer"]:
            if scale.get("epsilon", 1e-8):  # Such statistics are of rounded numbers.
                parts[0] = parts[0].astype(np.float32)
            standard = (parts[0] - scale["mean"]) / scale["deviation"]
            parts[0] = np.clip(standard, -scale["clip"], scale["clip"])
        if policy["previous_action"]:
            parts.append(action)
        if policy["previous_reward"]:
            parts.append(np.clip([reward], -limit, limit) / policy.get("reward_unit", 1))
        if ids := policy.get("agent_ids"):
            if str(agent) not in ids:
                raise ValueError(f"Agent {agent} is not among those of policy {name}: {ids}.")
            parts.append(np.array(ids) == str(agent))
        return np.concatenate(parts).astype(np.float32)

    def _policy_of(self, agent: str) -> str:
        names = [
            name
            for name, policy in self._policies.items()
            if agent in policy["agents"]
            or (self._export["globs"] and any(fnmatchcase(agent, p) for p in policy["agents"]))
        ]
        if len(names) != 1:
            raise ValueError(f"Agent {agent} must match one policy, and matches {names}.")
        return str(names[0])


def _children(kind: str, body: Any) -> Any:
    return dict(body).items() if kind == "dict" else enumerate(body)


def _size(space: Space) -> int:
    ((kind, body),) = space.items()
    if kind in ("dict", "tuple"):
        return sum(_size(child) for _, child in _children(kind, body))
    if kind == "repeated":
        return int(body["max_len"]) * (1 + _size(body["item"]))
    if kind in ("box", "multi_binary"):
        return int(np.prod(body["shape"] if kind == "box" else body))
    return int(np.sum(body["n"]))


def _bounds(box: Space) -> tuple[np.ndarray, np.ndarray]:
    low, high = (np.array(box[key], np.float64) for key in ("low", "high"))  # None becomes NaN.
    return np.where(np.isnan(low), -np.inf, low), np.where(np.isnan(high), np.inf, high)


def _action_scale(box: Space, scale: Any) -> tuple[Any, Any]:
    """The centre and the radius: of the bounds, or else of the typical actions."""
    low, high = _bounds(box)
    nearest, size = np.clip(0, low, high), np.maximum(-low, high)
    is_open, centre, radius = size >= 1e9, np.zeros_like(size), np.ones_like(size)
    if scale is not None:
        is_open &= (size >= 1e15) | ((size >= 1e6 * np.abs(nearest)) & (scale != "bounds"))
        radius = np.maximum(np.abs(nearest), 1 if scale == "bounds" else scale)
        centre = np.where(np.abs(nearest) == radius, 2 * nearest, 0)
    low, high = np.where(is_open, centre - radius, low), np.where(is_open, centre + radius, high)
    return (high + low) / 2, (high - low) / 2


def _take(numbers: Iterator[Any], shape: Any) -> np.ndarray:
    return np.reshape([next(numbers) for _ in range(int(np.prod(shape)))], shape)


def _at(holder: Any, key: str) -> Any:
    """What a dotted key names, or None."""
    first, dot, rest = key.partition(".")
    if isinstance(holder, tuple | list):
        holder = {str(place): each for place, each in enumerate(holder)}
    if not isinstance(holder, Mapping):
        return None
    return holder.get(key) if key in holder or not dot else _at(holder.get(first), rest)


def _mask_values(mask: Any, fields: Any, is_strict: bool) -> np.ndarray:
    """`fields` has each part's number of options, in a mask's order. Logits go by name."""
    if mask is None:
        return np.ones(_options(fields))
    if isinstance(fields, int):
        return _flat(mask)
    own = dict(fields if isinstance(fields, dict) else enumerate(fields))
    if isinstance(mask, Mapping):
        parts: dict[Any, Any] = {str(key): part for key, part in mask.items()}
        if not parts.keys() <= own.keys() and is_strict and isinstance(fields, dict):
            parts = {key.removesuffix("_mask").removeprefix("mask_"): p for key, p in parts.items()}
            if not parts.keys() <= own.keys():
                raise ValueError(f"A mask has the keys {list(mask)}, and not {list(own)}.")
        elif not parts.keys() <= own.keys():
            in_order = [parts[key] for key in sorted(parts)], [own[key] for key in sorted(own)]
            return _mask_values(*in_order, is_strict)
    elif _follows_the_space(mask):
        parts = dict(zip(own, mask, strict=True))
    else:
        edges = np.cumsum(list(map(_options, own.values())))[:-1]
        parts = dict(zip(own, np.split(_flat(mask), edges), strict=True))
    return np.concatenate(
        [_mask_values(parts.get(key), own[key], is_strict) for key in sorted(own)]
    )


def _follows_the_space(mask: Any) -> bool:
    if isinstance(mask, list | tuple):
        return any(map(_follows_the_space, mask))
    return mask is None or isinstance(mask, Mapping)


def _options(fields: Any) -> int:
    if isinstance(fields, int):
        return fields
    return sum(map(_options, fields.values() if isinstance(fields, dict) else fields))


def _flat(mask: Any) -> np.ndarray:
    if isinstance(mask, Mapping):
        mask = [mask[key] for key in sorted(mask, key=str)]
    is_nested = isinstance(mask, list | tuple)
    return np.concatenate(list(map(_flat, mask))) if is_nested else np.ravel(mask)
