"""Turns what earlier releases stored into today's form, as it is read. No file is changed.

People edit these files, so what has the wrong type is left for the reader's validation to name.
The values here are those of the past, and must not follow today's defaults.
"""

import json
import re
from ast import literal_eval
from contextlib import suppress
from functools import reduce
from pathlib import Path
from statistics import fmean
from typing import Any

from harness import usercode
from harness.errors import ConfigError

Json = dict[str, Any]

FORMAT = 7
"""Of experiment.yaml, summary.json and checkpoints. Raise it if a release would misread them."""

_FIRST_IN_SETTINGS = 4
"""The first format whose experiment.yaml has its number."""
_FIRST_STRICT = 5
"""The first format with variables, and with the refusals that come in mid-run."""
_TOP_LEVEL = {"name", "algorithm", "framework", "env", "policies", "sampler", "seeds", "stop"}
_ALWAYS_WRITTEN = {"env": {"source", "args", "normalize"}, "checkpoint": {"every", "keep"}}
_PRESET_BLOCKS = {"env", "model", "training", "evaluation", "stop", "self_play"}
_USE_LSTM = re.compile(r"((?:policies\.[^.]+\.)?model)\.use_lstm")
_VARIABLE = re.compile(r"\$\{(?=[A-Za-z_]\w*(:-[^{}]*)?\})")
_SELDOM_TYPED = {"use_lstm", "conv_activation", "custom_model_config"}
_UNSAID: dict[str, Json] = {
    "env": {"action_mask": False, "agent_id": False, "team_reward": None},
    "training": {"anneal_lr": False},
    "evaluation": {"explore": False},
}
_STANDARD_OF_FORMAT_6 = {"gamma": 0.95}
_SELF_PLAY_OF_FORMAT_6 = {"gamma": 0.99, "num_epochs": 3, "lr": 1e-3, "entropy_coeff": 0.15}
_SELF_PLAY_OF_FORMAT_6 |= {"train_batch_size": 4096, "anchor_coeff": 0.0}


def is_stored_settings(data: Json, file: Path) -> bool:
    """Whether a run wrote this file. Before format 4 it has no number, but has every default."""
    if _has_number(data):
        return True
    has_all = data.keys() >= _TOP_LEVEL and all(
        _block(data, name).keys() >= keys for name, keys in _ALWAYS_WRITTEN.items()
    )
    is_in_run = any(file.with_name(name).is_file() for name in ("summary.json", "plan.json"))
    has_model_defaults = _block(data, "model").keys() >= _SELDOM_TYPED
    varies_algorithm = "algorithm" in _space(data)  # Then it has none.
    return has_all and (is_in_run or has_model_defaults or varies_algorithm)


def settings(data: Json, file: Path) -> None:
    """Take the number out of an experiment.yaml, and write in what its format left unsaid."""
    number = data.pop("format") if _has_number(data) else 3
    if not _is_older(number, file):
        return
    if number < _FIRST_IN_SETTINGS:
        _settings_of_format_3(data)
    _training_of_format_6(data)
    if number >= _FIRST_STRICT:
        return
    data.update(_without_variables(data))
    env = _block(data, "env")
    env.setdefault("is_lenient", True)
    if env.get("batched") is True and env.get("global_state", "auto") == "auto":
        env["global_state"] = "observations"  # A batched `state()` was not read.


def _training_of_format_6(data: Json) -> None:
    """Each choice of a searched block was filled from the preset as it then was."""
    preset = str(data.get("preset")).lower()
    if preset == "rllib":
        return
    unsaid: Json = {"recompute_advantages": False}
    if preset == "selfplay":
        unsaid["anchor_coeff"] = 0.0
    if isinstance(block := data.get("training") or {}, dict):
        data["training"] = unsaid | block
    for options in _block(_space(data), "training").values():
        for option in options if isinstance(options, list) else ():
            if isinstance(option, dict):
                option.update(training_choice(option, preset))


def training_choice(choice: Json | str, preset: str) -> Json:
    """A searched `training` block of format 6 or before. result.json has it as text."""
    own = literal_eval(choice) if isinstance(choice, str) else choice
    unsaid = _SELF_PLAY_OF_FORMAT_6 if preset == "selfplay" else _STANDARD_OF_FORMAT_6
    return own if preset == "rllib" else {"recompute_advantages": False} | unsaid | own


def _settings_of_format_3(data: Json) -> None:
    env, space = _block(data, "env"), _space(data)
    # A searched block had RLlib's values for what it left out, whatever the preset.
    if "preset" not in data or space.keys() & _PRESET_BLOCKS:
        data["preset"] = "rllib"
    if "frame_stack" not in env:  # Else this file is newer than the setting, and leaves it out.
        env.setdefault("scale_bounds", "always")
    if not (env.get("normalize") or "env.normalize" in space):
        env.pop("scale_bounds", None)  # It was written, and meant nothing.
    for path in [path for path in space if _USE_LSTM.fullmatch(str(path))]:
        # `rnn: lstm` won over `use_lstm: false`.
        if reduce(_block, path.split(".")[:-1], data).get("rnn") == "lstm":
            kinds = _block(space, path).items()
            space[path] = {k: [True] * len(v) if k in ("grid", "choice") else v for k, v in kinds}
    if "central" in _critics(data):
        env.setdefault("global_state", "mean")
    for name, unsaid in _UNSAID.items():
        if isinstance(block := data.get(name) or {}, dict):
            data[name] = unsaid | block
    # The presets wrote that, and it did not say how the policy was deployed, which was greedily.
    if _block(data, "evaluation").get("explore") is True:
        data["evaluation"]["explore"] = "auto"


def summary(stored: Json, number: int, run: Path) -> None:
    trials = stored.get("trials")
    if not (_is_older(number, run) and number <= 3 and isinstance(trials, list)):
        return
    for trial in (each for each in trials if isinstance(each, dict)):
        if trial.get("score") is None and not (trial.get("score_metric") or trial.get("self_play")):
            trial["score"] = trial.get("return_mean")
        _rename_use_lstm(_block(trial, "params"))
        if trial.get("status") == "finished":
            trial.setdefault("reached", _reached(trial))


def result(row: Json) -> Json:
    """A line of result.json. It has no number, as a resumed run's file mixes formats."""
    if "return_mean" in row:
        row.setdefault("score", row["return_mean"])
    if row.get("done") and "warnings" not in row:
        row["reached"] = _reached(row)
    _rename_use_lstm(_block(_block(row, "config"), "trial"), none="None")  # As Tune is given it.
    return row


def lacks_diagnostics(policies: Json) -> bool:
    """Whether a result is of format 1, whose trainer measured nothing for the learning doctor."""
    return any("entropy" in each and "approx_kl" not in each for each in policies.values())


def checkpoint(metadata: Json, folder: Path) -> None:
    """Take the number out of a checkpoint.json, and write in what its format lacks."""
    if not _is_older(metadata.pop("format"), folder):
        return
    if "scores" in metadata:
        returns = [sum(each["returns"].values()) for each in metadata["scores"]["recent"]]
        metadata.setdefault("score", fmean(returns) if returns else None)
    _rename_use_lstm(_block(metadata, "params"))
    metadata.setdefault("greedy", list(_block(metadata, "kl_coeffs")))  # As they were deployed.
    if "layout" in metadata:
        metadata["layout"] = layout(metadata["layout"])


def policy(parts: Json) -> None:
    """A policy's arrays in a checkpoint, where each framework had its own form of Adam's state.

    The built-in network's weights need its layers to be converted: see models/migrate.py.
    """
    stored, optimizer = parts.get("optimizer", {}), {}
    if "0000" in stored:  # Keras's count of steps, its first moments, and its second ones.
        optimizer["steps"], *moments = (stored[key] for key in sorted(stored))
        for index, array in enumerate(moments):
            is_second, number = divmod(index, len(moments) // 2)
            optimizer[f"{'squares' if is_second else 'means'}/{number}"] = array
    elif counts := [array for key, array in stored.items() if key.endswith(".step")]:
        optimizer["steps"] = max(counts).astype("int64")  # PyTorch counted for each weight.
        for key, array in stored.items():
            number, _, kind = key.partition(".")
            if name := {"exp_avg": "means", "exp_avg_sq": "squares"}.get(kind):
                optimizer[f"{name}/{number}"] = array
    if optimizer:
        parts["optimizer"] = optimizer
    if "target" in parts and parts["target"].keys() == {f"0.{key}" for key in parts["weights"]}:
        parts["target"] = {key: parts["target"][f"0.{key}"] for key in parts["weights"]}


def layout(described: Json) -> Json:
    """The agents and spaces in a checkpoint, or in an export's policy.json."""
    unsaid = {
        "agent_ids": [],
        "agent_action_spaces": {},
        "known_agents": [],
        "action_encoding": {"scale": None, "mask_fields": None, "masks_are_flags": False},
        "common_scale": False,
        "frame_stack": 1,
        "reward_unit": 1.0,
    }
    encoding = dict.fromkeys(("boards_are_images", "is_raw", "keeps_flags"), False)
    encoding["scales_wide_bounds"] = True
    policies = {
        name: unsaid | policy | {"encoding": encoding | policy.get("encoding", {})}
        for name, policy in described["policies"].items()
    }
    of_env = {
        "fixed_team": False,
        "mask_key": "action_mask",
        "masks_in_infos": {},
        "needs_rewards": False,
    }
    return of_env | described | {"policies": policies}


def statistics(arrays: Json) -> Json:
    """A normaliser's part of a checkpoint, or of an export. Its floor was an absolute one."""
    return {"epsilon": 1e-8} | arrays


def export(described: Json) -> Json:
    """An export's policy.json."""
    policies = {name: {"greedy": True} | each for name, each in described["policies"].items()}
    return layout(described | {"policies": policies})


def original_folder(run: Path) -> Path | None:
    """Where the code came from, for a run with no source.json. Its first plan.json names a file."""
    for plan in (run / "history/1/plan.json", run / "plan.json"):
        with suppress(OSError, ValueError, LookupError, TypeError):
            reference = str(json.loads(plan.read_bytes())["env"])
            # A module that was named without a file came from the working directory.
            module = reference.rpartition(":")[0].replace(".", "/")
            file = usercode.file_of(reference) or Path.cwd() / f"{module}.py"
            is_known = file.is_absolute() and (file.exists() or usercode.file_of(reference))
            for root in file.parents if is_known else ():
                if (run / "source" / file.relative_to(root)).is_file():
                    return root
    return None


def _is_older(number: int, path: Path) -> bool:
    """Raises if it is newer."""
    if number > FORMAT:
        raise ConfigError(
            f"{path} has format {number}, from a newer harness, and this one reads up to {FORMAT}. "
            "Upgrade to open it."
        )
    return number < FORMAT


def _without_variables(value: Any) -> Any:
    """`${NAME}` was plain text, which is now written `$${NAME}`."""
    if isinstance(value, dict):
        return {key: _without_variables(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_without_variables, value))
    return _VARIABLE.sub("$${", value) if isinstance(value, str) else value


def _reached(trial: Json) -> Json:
    """Stops were not confirmed, so a trial that has ended has met any up to its last values."""
    if trial.get("curriculum_stage", 0) != trial.get("curriculum_stages", 1) - 1:
        return {}
    values = {"score": trial.get("score"), "return": trial.get("return_mean")}
    return {rule: value for rule, value in values.items() if type(value) in (int, float)}


def _has_number(data: Json) -> bool:
    return type(data.get("format")) is int and data["format"] >= _FIRST_IN_SETTINGS


def _rename_use_lstm(params: Json, none: str | None = None) -> None:
    """A trial's searched values, with `rnn` in the place of `use_lstm`."""
    for path in list(params):
        value = params.pop(path)
        if found := _USE_LSTM.fullmatch(path):
            is_on = str(value).lower() in ("1", "1.0", "on", "t", "true", "y", "yes")
            path, value = f"{found[1]}.rnn", "lstm" if is_on else none
        params[path] = value


def _space(data: Json) -> Json:
    return _block(_block(data, "search"), "space")


def _block(parent: Any, name: str) -> Json:
    found = parent.get(name) if isinstance(parent, dict) else None
    return found if isinstance(found, dict) else {}


def _critics(data: Json) -> list[str]:
    """Each value that `model.critic` has, for a policy or in a search."""
    owners = data, *_block(data, "policies").values()
    critics = [_block(owner, "model").get("critic") for owner in owners]
    space = _space(data)
    for path in (path for path in space if str(path).endswith("model.critic")):
        for options in _block(space, path).values():
            critics += options if isinstance(options, list) else []
    return [str(each).lower() for each in critics]
