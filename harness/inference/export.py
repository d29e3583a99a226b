"""Writes trained policies as ONNX, checks them, and reads them back."""

import json
import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from harness.config import Experiment
from harness.envs.layout import PolicySpaces
from harness.envs.serialization import layout_from_json, layout_to_json
from harness.envs.vector.normalizer import CLIP, RunningMeanStd, deviation_of
from harness.errors import ConfigError, HarnessError, explain
from harness.inference import loading, run_policy
from harness.inference.loading import LoadedPolicies
from harness.inference.wrappers import why_needed
from harness.models.actor import ActionSampler, ActorOutput, Extras
from harness.runs import atomic, migrate
from harness.runs.reader import Location
from harness.spaces.masks import MASK

DESCRIPTION = "policy.json"
TOLERANCE = 1e-3
_ENCODING = {
    "frame_columns": "With frame_stack, the encoded observations go side by side, oldest first, "
    "and these columns of them take the place of one. The first observation fills the stack.",
    "row": "The encoded observation, normalised; then the previous action; then its reward; "
    "then a one-hot of the agent's place in agent_ids.",
    "box": "Flat. A number with two bounds within 1e9 is scaled to [-1, 1]. If the "
    "policy's encoding has scales_wide_bounds false, they must also be at most 1,000 apart. With "
    "is_raw, none is scaled, and with keeps_flags none whose bounds are 0 and 1.",
    "previous_reward": "Divided by reward_unit.",
    "mask": "A flag for each option, in the order of action_encoding.mask_fields.",
    "discrete": "One-hot. So is each part of a multi_discrete.",
    "dict": "The fields in the order given here. A tuple likewise.",
    "repeated": "For each of max_len places, 1 and the item, or zeros.",
    "previous_action": "Each choice one-hot, then the reals clipped to [-1, 1]. Zeros at first.",
    "logits": "Each choice's scores; then the reals' means, where [-1, 1] spans the Box; then "
    "their log deviations. For a Box with no bounds, or huge ones, see run_policy.py.",
}


def export(
    location: Location,
    out: Path,
    trial: str | None,
    iteration: int | None,
    *,
    without_wrappers: bool = False,
) -> dict[str, Any]:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise ConfigError(f"{out} is in use, and nothing is overwritten. Choose another --out.")
    trained = loading.load(location, trial, iteration, 0)
    wrappers = ", ".join(each["name"] for each in _wrappers(trained.experiment))
    is_checked = wrappers and not (without_wrappers or trained.experiment.env.is_lenient)
    origin = trained.origin["trial"], trained.origin["iteration"]
    if is_checked and (why := why_needed(location, *origin)):
        raise ConfigError(
            f"An export cannot hold env.wrappers, and {why}. Pass --without-wrappers, and apply "
            f"them where you deploy it: {wrappers}."
        )
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out.parent, prefix=".export-") as scratch:
            (draft := Path(scratch, "export")).mkdir()
            gaps = _write(trained, draft)
            out.mkdir(exist_ok=True)
            for file in sorted(draft.iterdir(), key=lambda file: file.name == DESCRIPTION):
                shutil.move(file, out / file.name)
    except OSError as error:
        raise ConfigError(f"Cannot write to {out}: {error.strerror}.") from None
    warnings = list(trained.warnings)
    if wrappers:
        warnings.append(f"The export does not hold env.wrappers. Apply them yourself: {wrappers}.")
    return trained.origin | {"out": str(out), "differences": gaps, "warnings": warnings}


def is_export(location: Location) -> bool:
    return os.path.isfile(Path(location, DESCRIPTION))


def read(folder: Path, seed: int | None) -> LoadedPolicies:
    try:
        described = json.loads((folder / DESCRIPTION).read_text(encoding="utf-8"))
        if described["format"] > run_policy.FORMAT:
            raise ConfigError(f"{folder} is from a newer harness. Upgrade to read it.")
        described = migrate.export(described)
        layout, rng = layout_from_json(described), np.random.default_rng(seed)
        policies = {name: described["policies"][name] for name in layout.policies}
        actors: Any = {
            name: _OnnxActor(folder, policy, layout.policies[name], rng)
            for name, policy in policies.items()
        }
        moments = {n: _moments(p["normalizer"]) for n, p in policies.items() if p["normalizer"]}
        settings = {"environment": {"clip_rewards": described["clip_rewards"]}}
        env = {"source": "external", "normalize": False}  # `moments` has each policy's own.
        experiment = Experiment.model_validate({"env": env, "rllib": settings})
        greedy = frozenset(name for name, policy in policies.items() if policy["greedy"])
        rngs, origin = dict.fromkeys(policies, rng), described["origin"]
        return LoadedPolicies(experiment, layout, lambda: actors, rngs, greedy, moments, origin)
    except HarnessError:
        raise
    except Exception as error:  # onnxruntime's errors have no base of their own.
        raise ConfigError(f"The export {folder} is damaged: {error!r:.300}") from None


class _OnnxActor:
    def __init__(
        self, folder: Path, policy: dict[str, Any], layout: PolicySpaces, rng: np.random.Generator
    ) -> None:
        self._graph = run_policy.open_graph(folder / policy["onnx"])
        self.initial_state = [np.array(part, np.float32) for part in policy["initial_state"]]
        self._sample = ActionSampler(layout.actions, rng)

    def act(
        self, rows: np.ndarray, state: Sequence[np.ndarray], explore: bool, extras: Extras
    ) -> ActorOutput:
        logits, *after = run_policy.run_graph(self._graph, rows, state)
        return ActorOutput(*self._sample(logits, explore, extras.get(MASK)), after)


def _write(trained: LoadedPolicies, folder: Path) -> dict[str, float]:
    description = layout_to_json(trained.layout)
    for name, layout in trained.layout.policies.items():
        try:
            trained.models[name].to_onnx(folder / f"{name}.onnx")
        except (HarnessError, OSError):
            raise
        except Exception as error:
            raise ConfigError(
                f"The model of policy {name} has no ONNX form:\n{explain(error)}"
            ) from error
        moments = trained.moments.get(name)
        description["policies"][name] |= {
            "onnx": f"{name}.onnx",
            "greedy": name in trained.greedy,
            "frame_columns": layout.frames and layout.frames.columns,
            "inputs": layout.size,
            "choices": layout.actions.discrete_sizes,
            "reals": layout.actions.continuous_size,
            "initial_state": list(trained.actors[name].initial_state),
            "normalizer": moments
            and {
                "mean": moments.mean,
                "deviation": moments.deviation,
                "epsilon": moments.epsilon,
                "clip": CLIP,
            },
        }
    origin = {key: trained.origin[key] for key in ("trial", "iteration")}
    header = {
        "format": run_policy.FORMAT,
        "origin": {"name": trained.experiment.name, **origin},
        "encoding": _ENCODING,
        "wrappers": _wrappers(trained.experiment),
        "clip_rewards": trained.experiment.rllib.environment.clip_rewards,
    }
    (folder / DESCRIPTION).write_bytes(atomic.as_json(header | description))
    shutil.copyfile(run_policy.__file__, folder / "run_policy.py")
    return {name: _difference(trained, name, folder) for name in trained.layout.policies}


def _wrappers(experiment: Experiment) -> list[dict[str, Any]]:
    """A file's folder is left out, as it is a path of this machine."""
    return [{"name": Path(each.source).name, "args": each.args} for each in experiment.env.wrappers]


def _moments(scale: dict[str, Any]) -> RunningMeanStd:
    epsilon, mean = migrate.statistics(scale)["epsilon"], np.array(scale["mean"])
    variance = np.square(scale["deviation"]) - np.square(deviation_of(0, mean, epsilon))
    return RunningMeanStd(2, mean, 2 * np.maximum(variance, 0), epsilon)


def _check_choice(
    name: str, output: ActorOutput, choose: ActionSampler, layout: PolicySpaces
) -> None:
    is_alike = output.logits.shape[1] == layout.actions.logits
    if not (is_alike and np.allclose(choose(output.logits, False)[0], output.actions)):
        raise ConfigError(
            f"The model of policy {name} has its own way to choose actions from its logits, "
            "which an export cannot describe."
        )


def _difference(trained: LoadedPolicies, name: str, folder: Path) -> float:
    """The largest gap between the export and the checkpoint, each carrying its own state."""
    layout, actor = trained.layout.policies[name], trained.actors[name]
    rng = np.random.default_rng(0)
    normalize, space = trained.normalizers().get(name), layout.env_observations.space
    space.seed(0)
    try:
        standalone, exported = run_policy.Policy(folder), read(folder, 0).actors[name]
    except Exception as error:
        raise ConfigError(f"onnxruntime cannot run policy {name}: {error!s:.600}") from None
    pairs = []
    for count in (1, 5):
        ours = theirs = [np.repeat(part[None], count, axis=0) for part in actor.initial_state]
        for _ in range(6):
            observations = [space.sample() for _ in range(count)]
            rows = layout.env_observations.encode(observations, lambda _: "A sample")
            if layout.frames:
                rows = layout.frames.join(rows[:, None].repeat(layout.frames.count, axis=1))
            actions = layout.actions.as_features(layout.actions.random(count, rng))
            parts = [normalize(rows) if normalize else rows]
            if layout.previous_action:
                parts.append(actions)
            if layout.previous_reward:
                parts.append(np.zeros((count, 1), np.float32))
            rows = np.hstack([*parts, np.eye(count, len(layout.agent_ids), dtype=np.float32)])
            agent = next(iter(layout.agent_ids), None)
            pairs.append((rows[0], standalone.row(name, observations[0], actions[0], 0.0, agent)))
            expected = actor.act(rows, ours, False, {})
            _check_choice(name, expected, ActionSampler(layout.actions, rng), layout)
            got = exported.act(rows, theirs, False, {})
            ours, theirs = list(expected.state), list(got.state)
            pairs += zip([expected.logits, *ours], [got.logits, *theirs], strict=True)
    gap = max(float(np.max(np.abs(a - b) / np.maximum(1, np.abs(a)))) for a, b in pairs)
    if not gap <= TOLERANCE:
        raise ConfigError(
            f"The export of policy {name} differs from the checkpoint by {gap:.2g}, so it is not "
            "written. A model that draws random numbers, or branches in Python, cannot be exported."
        )
    return gap
