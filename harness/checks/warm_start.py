"""`init_from`: the trained policies that an experiment starts from."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.config import Experiment, Model, Study, presets, validation
from harness.config.types import Section
from harness.envs.layout import SHARED, EnvLayout
from harness.envs.serialization import check_compatible, keep_trained_scales, layout_to_json
from harness.envs.vector.global_state import STATE
from harness.errors import ConfigError
from harness.learning.return_scaling import REWARD_NORMALIZER, VALUE_NORMALIZER
from harness.runs import checkpoint
from harness.runs.checkpoint import Snapshot
from harness.runs.reader import open_checkpoint

INITIAL = "initial"
"""The folder in a run that holds the weights that it started from."""
FREE_TO_CHANGE = {"max_seq_len", "custom", "custom_model_config"}
"""Settings of `model` that may change without changing the shapes of the weights."""


@dataclass(frozen=True)
class _SourceCheckpoint:
    location: str
    snapshot: Snapshot
    experiment: Experiment | None
    """None for a checkpoint that is outside any run."""

    @property
    def policies(self) -> list[str]:
        return sorted(name for name, parts in self.snapshot.policies.items() if "weights" in parts)

    def env_settings(self) -> dict[str, Any]:
        """The settings of `env` that decide what its networks' inputs mean."""
        layout = self.snapshot.metadata.get("layout", {})
        policies = layout.get("policies", {}).values()
        is_normalized = "normalizer" in self.snapshot.policies[self.policies[0]]
        found: dict[str, Any] = {"normalize": is_normalized}
        if "scores" not in self.snapshot.metadata:
            return found  # A run's own `initial/`, whose settings were checked when it was made.
        found["agent_id"] = any(each["agent_ids"] for each in policies)
        found["frame_stack"] = max((each["frame_stack"] for each in policies), default=1)
        if is_normalized:
            is_scaled = all(each["encoding"]["scales_wide_bounds"] for each in policies)
            found["scale_bounds"] = "always" if is_scaled else "auto"
        if any(each["critic_inputs"] for each in policies):
            found["global_state"] = "auto" if layout["fixed_team"] else "mean"
        return found

    def training_settings(self, policy: str) -> dict[str, bool]:
        """The settings of `training` that decide the units of a policy's critic."""
        parts = self.snapshot.policies[policy]
        return {
            "normalize_values": VALUE_NORMALIZER in parts,
            "normalize_rewards": REWARD_NORMALIZER in parts,
        }

    def policy_for(self, experiment: Experiment, name: str) -> str:
        names = self.policies
        asked = getattr(experiment.blocks.get(name), "init_policy", None)
        if (asked or name) in names or (len(names) == 1 and not asked):
            return asked or (name if name in names else names[0])
        raise ConfigError(
            f"init_from: {self.location} has no policy {asked or name}. It has: "
            f"{', '.join(names)}. Name one in policies.{name}.init_policy."
        )


class WarmStart:
    def __init__(self, notes: list[str]) -> None:
        self._sources: dict[str, _SourceCheckpoint] = {}
        self.notes = notes

    def with_their_models(self, study: Study) -> Study:
        """Give each policy that has `init_from` the model and inputs that it was trained with."""
        experiment, values = study.experiment, dict[str, Any]()

        def written_in(section: Section, *at: str) -> set[str]:
            keys = section.model_fields_set
            return {key for key in keys if not presets.is_from_preset(study.document, (*at, key))}

        for name in validation.with_networks(experiment):
            source = self._source_of(experiment, name)
            if source is None:
                continue
            for key, value in source.env_settings().items():
                is_other = value != getattr(experiment.env, key)
                if is_other and key not in written_in(experiment.env, "env"):
                    values.setdefault(f"env.{key}", value)
            their_name = source.policies[0]
            if experiment.policies != "per_agent":
                their_name = source.policy_for(experiment, name or SHARED)
            block, settings = experiment.blocks.get(name), experiment.settings_of(name)
            prefix = f"policies.{name}." if name else ""
            written = written_in(experiment.training, "training")
            written |= block.training.model_fields_set if block else set()
            for key, value in source.training_settings(their_name).items():
                is_other = value != getattr(settings.training, key)
                if is_other and settings.trainable and key not in written:
                    values[f"{prefix}training.{key}"] = value
            if source.experiment is None:
                continue
            theirs = source.experiment.settings_of(their_name)
            written = written_in(block.model, "policies", name, "model") if block else set()
            if not (block and block.init_from):
                written |= written_in(experiment.model, "model")
            for key in Model.model_fields:
                value, path = getattr(theirs.model, key), f"{prefix}model.{key}"
                ours = [getattr(each.settings_of(name).model, key) for each in study.variants()]
                is_unused = validation.why_unused(experiment, theirs, "model", key)
                if is_unused or all(each == value for each in ours):
                    continue
                if key not in written and ours[1:] == ours[:-1]:
                    values[path] = value
                elif key not in FREE_TO_CHANGE:
                    raise ConfigError(
                        f"{path} must be {value} to start from {source.location}, which was "
                        "trained so. Leave it out, and it is taken from there."
                    )
        preset = presets.values_of(experiment.preset)
        if replaced := [path for path in values if ".".join(path.split(".")[-2:]) in preset]:
            self.notes.append(
                f"These are as the run in init_from has them, not as preset {experiment.preset} "
                f"does: {', '.join(f'{path}: {values[path]}' for path in replaced)}."
            )
        return study.with_values(values, "init_from") if values else study

    def snapshot(self, experiment: Experiment, layout: EnvLayout) -> Snapshot | None:
        """The weights and normalisers to start with, under this experiment's names.

        The layout gets the scales that they were trained with, and is refused if they do not fit.
        """
        parts: dict[str, Any] = {}
        for name in layout.policies:
            if (source := self._source_of(experiment, name)) is None:
                continue
            their_name, snapshot = source.policy_for(experiment, name), source.snapshot
            theirs = snapshot.policies[their_name]
            inputs, settings = source.env_settings().items(), experiment.settings_of(name)
            units = source.training_settings(their_name).items() if settings.trainable else ()
            framework = snapshot.framework if settings.model.custom else experiment.framework
            for setting, needed, has in (
                ("framework", framework, experiment.framework),
                *((f"training.{k}", value, getattr(settings.training, k)) for k, value in units),
                *(
                    (f"env.{key}", value, getattr(experiment.env, key))
                    for key, value in inputs
                    if key != "global_state"  # `auto` may mean `mean`. The sizes are checked below.
                ),
            ):
                if needed != has:
                    raise ConfigError(
                        f"{setting} must be {str(needed).lower()} to start from {source.location}."
                    )
            if stored := snapshot.metadata.get("layout"):
                keep_trained_scales(layout, name, trained := stored["policies"][their_name])
                self.notes += check_compatible(trained, name, layout.policies[name])
            kept = theirs.keys() - {"optimizer", "target", "anchor"}
            parts[name] = {p: theirs[p] for p in kept if not p.startswith(checkpoint.POOL_PART)}
            # The normalisers of a central critic's other inputs.
            for other in snapshot.policies.keys() - source.policies:
                if other == STATE or other in layout.fixed:
                    parts[other] = snapshot.policies[other]
        if not parts:
            return None
        # Trials that begin only after a resume take their scales from this layout.
        return Snapshot(experiment.framework, 0, {"layout": layout_to_json(layout)}, parts)

    def _source_of(self, experiment: Experiment, policy: str) -> _SourceCheckpoint | None:
        location = experiment.origin_of(policy)
        if location and location not in self._sources:
            path = Path(location)
            if (path / checkpoint.METADATA).exists() and path.parent.parent.name != "tune":
                self._sources[location] = _SourceCheckpoint(location, checkpoint.read(path), None)
            else:
                run, name, stored = open_checkpoint(location)
                snapshot = checkpoint.read(stored.path)
                theirs = run.experiment_of(name, snapshot.metadata.get("params"))
                self._sources[location] = _SourceCheckpoint(location, snapshot, theirs)
                self.notes += run.warnings
        return self._sources[location] if location else None


def pointing_at_the_copy(tree: dict[str, Any]) -> dict[str, Any]:
    """A run's settings, with each `init_from` pointing at the run's own copy."""
    blocks = tree["policies"].values() if isinstance(tree["policies"], dict) else ()
    for block in (tree, *blocks):
        block.pop("init_policy", None)
        if block.get("init_from"):
            block["init_from"] = INITIAL
    return tree
