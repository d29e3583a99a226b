"""Translates an RLlib experiment key by key, then drops the settings that fail validation."""

import difflib
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from harness.config import Experiment, presets, sweep, validation
from harness.config.document import Document, rnn_for, split
from harness.config.loading import expand, is_rllib_format
from harness.config.messages import Problem, describe
from harness.config.yaml_io import Key, dump, read_file
from harness.errors import ConfigError
from harness.importing import environments, keys

_NOT_SET: tuple[Any, ...] = (None, -1, "auto", {}, [])
"""The values that RLlib stores for a key that is deprecated or left at its default."""
_NOT_SEARCHED = {"framework", "framework_str", "use_pytorch", "observation_filter", "model"}


@dataclass(frozen=True)
class Translated:
    text: str
    notes: list[str]


def translate(path: Path, name: str | None = None) -> Translated:
    duplicates: list[tuple[str, str]] = []
    data, _ = read_file(path, duplicates, as_rllib=True)
    if data.keys() == {"trial"}:
        raise ConfigError(
            f"{path} is from a run of harness, whose settings are in experiment.yaml."
        )
    named = {k: v for k, v in data.items() if isinstance(v, dict) and v.keys() & {"run", "config"}}
    if "run" in data or not named or "env" in data:
        env = data.get("env", {})
        has_env = not isinstance(env, dict) or "grid_search" in env
        if not (is_rllib_format(data) or "run" in data or has_env):
            raise ConfigError(f"{path} is neither a file of `rllib train` nor a params.json.")
        title = path.resolve().parent.name if path.name == "params.json" else path.stem
        named = {name or title: data if "run" in data else {"config": data}}
    if name is not None and name not in map(str, named):
        raise ConfigError(f"{path} has no experiment {name}. It has: {', '.join(map(str, named))}.")
    chosen = next(key for key in named if name in (None, str(key)))
    translator = _Translator(path)
    for place, text in duplicates:
        translator.drop(f"a key before {place}", f"{text} As in RLlib, the last one counts")
    translator.experiment(str(chosen), named[chosen])
    for other in (data.keys() if chosen in data else set()) - {chosen}:
        translator.drop(str(other), "It is not part of this experiment. Import another with --name")
    return translator.result()


class _Translator:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._values: dict[str, tuple[str, Any]] = {}
        """By the dotted path of our setting: the RLlib key that it came from, and its value."""
        self._dropped: dict[str, list[str]] = defaultdict(list)
        self._to_do: list[str] = []

    def drop(self, source: str, reason: str) -> None:
        self._dropped[reason].append(source)

    def experiment(self, name: str, spec: dict[str, Any]) -> None:
        config = dict(self._block("config", spec.get("config")))
        algorithm = spec.get("run") or ("APPO" if any("vtrace" in key for key in config) else "PPO")
        grid = _grid(algorithm)
        given = [str(each).upper() for each in (grid if isinstance(grid, list) else [algorithm])]
        if not (ours := [each for each in given if each in ("PPO", "APPO")]):
            raise ConfigError(f"{self._path}: run is {algorithm}, and harness trains PPO and APPO.")
        if "run" not in spec:
            self._to_do.append(f"The file names no algorithm. By its keys it is {algorithm}.")
        self._put("name", "name", name)
        self._put("", "preset", "rllib")  # For the settings that the file leaves out.
        self._put("run", "algorithm", {"grid_search": ours} if ours[1:] else ours[0])
        for other in (each for each in given if each not in ours):
            self.drop(f"run {other}", "Only PPO and APPO are supported")
        self._env(config.pop("env", None) if spec.get("env") is None else spec["env"], config)
        self._config(config, "", "")
        for key, value in self._block("stop", spec.get("stop")).items():
            self._by_table(
                f"stop.{key}", key.rpartition("/")[2] if "/" in key else key, value, keys.STOP
            )
        others = {k: v for k, v in spec.items() if k not in ("run", "env", "config", "stop")}
        others |= self._block("checkpoint_config", others.pop("checkpoint_config", None))
        for key, value in others.items():
            if key == "num_samples" and type(value) is int and 0 < value <= sweep.MAX_TRIALS:
                first = self._values.get("seeds", ("", [0]))[1]
                if value > 1 and len(first) == 1 and type(first[0]) is int:
                    self._values["seeds"] = key, list(range(first[0], first[0] + value))
                else:
                    self.drop(key, "Repeats are seeds: list them in `seeds`")
            else:
                self._by_table(str(key), str(key), value, keys.EXPERIMENT)

    def result(self) -> Translated:
        while problems := self._problems(document := self._document()):
            paths = {".".join(problem.key): problem for problem in problems}
            culprits = {
                ours: problem
                for path, problem in paths.items()
                for ours in self._values
                if f"{path}.".removeprefix("search.space.").startswith(f"{ours}.")
            }
            if not culprits or "env.source" in culprits:
                raise ConfigError(f"{self._path} has no translation: {problems[0]}")
            for ours, problem in culprits.items():
                self.drop(self._values.pop(ours)[0] or ours, str(problem).rstrip("."))
        expand(document)
        order = [key for key in Experiment.model_fields if key in document.data]
        moved = [
            f"{source} -> {path}"
            for path, (source, _) in self._values.items()
            if source.startswith("evaluation_config")
            or (source and source.rpartition(".")[2] != path.rpartition(".")[2])
        ]
        notes = [f"Renamed: {', '.join(moved)}."] * bool(moved)
        notes += [f"Dropped {', '.join(names)}.\n  {why}." for why, names in self._dropped.items()]
        notes += [f"To do: {text}" for text in self._to_do]
        return Translated(
            dump({key: document.data[key] for key in order}, default_flow_style=None), notes
        )

    def _config(self, config: dict[str, Any], source: str, at: str) -> None:
        """Translate a `config` block. For a policy's own, `source` and `at` are the prefixes of
        RLlib's keys and of our settings; otherwise they are empty."""
        config = self._block(f"{source}multiagent", config.pop("multiagent", None)) | config
        if not at:
            to_train = (
                config.pop("policies_to_train")
                if isinstance(config.get("policies_to_train"), list)
                else None
            )
            self._policies(config.pop("policies", None), to_train)
        has_whole_episodes = config.get("batch_mode") == "complete_episodes"
        counts_steps = config.get("evaluation_duration_unit") == "timesteps"
        for key in sorted(config, key=lambda key: key in keys.OVERRULING):
            value, named = config[key], f"{source}{key}"
            if key in _NOT_SEARCHED:
                value = self._first_of(named, value)
            if key in ("model", "model_config", "_model_config", "model_config_dict"):
                self._model(self._block(named, value), f"{named}.", at)
            elif at and not keys.CONFIG.get(key, "").startswith(("training.", "model.")):
                self.drop(named, keys.REASONS.get(key, "A policy has only `model` and `training`"))
            elif key == "evaluation_config" and value:
                self._evaluation(named, self._block(named, value))
            elif key == "env_config" and _grid(value):
                self._put(named, "env.args", value)
            elif key == "env_config":
                for name, each in self._block(named, value).items():
                    self._put(f"{named}.{name}", f"env.args.{name}", each)
            elif key in ("framework", "framework_str"):
                self._put(
                    named, "framework", "tensorflow" if str(value).startswith("tf") else value
                )
            elif key == "use_pytorch":
                self._put(named, "framework", "torch" if value else "tensorflow")
            elif key == "observation_filter" and isinstance(value, str):
                self._put(named, "env.normalize", "MeanStd" in value)
            elif key == "seed" and value is not None:
                self._put(named, "seeds", _grid(value) or [value])
            elif key == "clip_rewards" and isinstance(value, bool):
                self._by_table(named, key, 1 if value else None, keys.CONFIG)
                self._to_do += ["clip_rewards now clips to 1, where RLlib took the sign."] * value
            elif key == "grad_clip":
                self._put(named, f"{at}training.grad_clip", value)  # Null is off, not unset.
            elif keys.CONFIG.get(key, "").endswith("fragment_length") and has_whole_episodes:
                self.drop(named, "With complete_episodes, no episode is cut")
            elif key == "evaluation_duration" and counts_steps:
                self.drop(named, "Evaluation counts episodes: write evaluation.episodes")
            else:
                self._by_table(named, key, value, keys.CONFIG, at)

    def _model(self, model: dict[str, Any], source: str, at: str) -> None:
        for key, value in model.items():
            if key == "lstm_use_prev_action_reward" and value not in _NOT_SET:
                for part in ("action", "reward"):
                    self._put(source + key, f"{at}model.lstm_use_prev_{part}", value)
            elif key == "use_lstm" and value not in _NOT_SET:
                grid = _grid(value)
                is_grid = isinstance(grid, list)
                rnn = {"grid_search": list(map(rnn_for, grid))} if is_grid else rnn_for(value)
                self._put(source + key, f"{at}model.rnn", rnn)
            elif key == "custom_model" and value:
                self._custom_model(source + key, value, at)
            elif key == "conv_filters" and isinstance(value, list) and value:
                self._put(source + key, f"{at}model.{key}", list(map(_square, value)))
                self._to_do.append(
                    "conv_filters pad by half the kernel in every layer, the last too."
                )
            else:
                self._by_table(source + key, key, value, keys.MODEL, at)

    def _policies(self, policies: Any, to_train: Any) -> None:
        if isinstance(policies, list):
            policies = dict.fromkeys(map(str, policies))
        specs = policies if isinstance(policies, dict) else {}
        if policies and not specs:
            self.drop(
                "policies", "It cannot be read. Write a block for each policy under `policies`"
            )
        if len(specs) < 2:
            specs = {"": next(iter(specs.values()), None)}
        for name, spec in specs.items():
            ours = re.sub(r"[^A-Za-z0-9_-]", "_", str(name)).lstrip("_-") or "policy"
            at = f"policies.{ours}." if name else ""
            if name:
                self._put("", f"{at}agents", f"{ours}*")
                self._to_do.append(f"{at}agents is a guess. Write the glob of its agents' ids.")
                if isinstance(to_train, list) and name not in to_train:
                    self._put("policies_to_train", f"{at}trainable", False)
            own = spec[3] if isinstance(spec, list) and len(spec) == 4 else None
            own = spec.get("config") if isinstance(spec, dict) else own
            if isinstance(own, dict) and name:
                self._config(dict(own), f"policies.{name}.", at)
            elif own:
                self.drop("the only policy's config", "Write it under `model` and `training`")

    def _env(self, env: Any, config: dict[str, Any]) -> None:
        names = _grid(env) or [env]
        if env is None:
            self._to_do.append("The file names no environment. Write it in env.source.")
            names = [environments.PLACEHOLDER]
        if not (isinstance(names, list) and all(name and isinstance(name, str) for name in names)):
            raise ConfigError(f"{self._path} must name its environment in `env`, not {env!r:.60}.")
        sources = [environments.code_reference(name, self._path.parent) for name in names]
        self._to_do += environments.to_do(sources, config)
        self._put("env", "env.source", {"grid_search": sources} if sources[1:] else sources[0])

    def _custom_model(self, source: str, name: Any, at: str) -> None:
        """It was written for RLlib, which gives a model the environment's own values."""
        reference = environments.code_reference(str(name), self._path.parent)
        if not isinstance(name, str) or ":" not in reference or reference.startswith("__main__:"):
            self.drop(source, keys.REASONS["custom_model"])
            source, reference = "", environments.PLACEHOLDER
        self._put(source, f"{at}model.custom", reference)
        self._to_do += environments.moved(reference)
        self._put("", f"{at}model.custom_inputs", "raw")

    def _evaluation(self, source: str, config: dict[str, Any]) -> None:
        for key, value in config.items():
            if key == "env_config" and value:
                self._put(f"{source}.{key}", "evaluation.args", value)
            elif key == "explore":
                self._put(f"{source}.{key}", "evaluation.explore", value)
            else:
                self.drop(f"{source}.{key}", "Evaluation has only its own `args` and `explore`")

    def _first_of(self, source: str, value: Any) -> Any:
        """For a setting that no search can vary, the first value of any grid."""
        if not (isinstance(grid := _grid(value), list) and grid):
            return value
        self._to_do.append(f"{source} was a grid, and only its first entry is kept.")
        return grid[0]

    def _by_table(
        self, source: str, key: str, value: Any, table: dict[str, str], at: str = ""
    ) -> None:
        is_unset = value in _NOT_SET or (
            value == 0 and key.startswith(("evaluation", "checkpoint"))
        )
        if key in table and (table is keys.STOP or not is_unset):
            self._put(source, at + table[key], value)
        elif key in keys.REASONS and value not in _NOT_SET:
            self.drop(source, keys.REASONS[key])
        elif is_unset:
            self.drop(source, "It is not set")
        elif close := difflib.get_close_matches(key, list(table), n=1, cutoff=0.85):
            self.drop(source, f"It is unknown. If {close[0]} was meant, write {table[close[0]]}")
        else:
            self.drop(source, keys.UNKNOWN)

    def _put(self, source: str, path: str, value: Any) -> None:
        if path in self._values:
            self.drop(self._values[path][0], f"{source} overrules it")
        self._values[path] = source, value

    def _block(self, name: str, value: Any) -> dict[str, Any]:
        if value is not None and not isinstance(value, dict):
            self.drop(name, f"It is {json.dumps(value, default=str):.60}, not a block of settings")
        return {str(key): each for key, each in value.items()} if isinstance(value, dict) else {}

    def _document(self) -> Document:
        data: dict[str, Any] = {}
        for path, (_, value) in self._values.items():
            key = tuple(path.split(".", 2)) if path.startswith("env.args.") else split(path)
            is_free_form = "env.args" in path or "custom_model_config" in path
            for at, each in _with_grids_in_search(key, value, is_free_form):
                block = data
                for name in at[:-1]:
                    block = block.setdefault(name, {})
                block[at[-1]] = each
        if sources := _grid(self._values["env.source"][1]):
            data["env"] = {"source": sources[0]} | data.get("env", {})
        return Document(data, source=str(self._path))

    def _problems(self, document: Document) -> list[Problem]:
        document = presets.applied(document)
        try:
            experiment = Experiment.model_validate(document.data)
            if problems := list(sweep.search_problems(experiment)):
                return problems
            variants = []
            for point in sweep.points(experiment):
                at_point = document
                for path, value in point.items():
                    at_point = at_point.assign(path, value, "")
                variants.append(Experiment.model_validate(at_point.data))
        except ValidationError as error:
            return list(describe(error))
        unread = set.intersection(*({p.key for p in validation.unread(each)} for each in variants))
        unread = {key for key in unread if not presets.is_from_preset(document, key)}
        return [
            *validation.conflicts(variants[0]),
            *(p for p in validation.unread(variants[0]) if p.key in unread),
        ]


def _with_grids_in_search(key: Key, value: Any, is_free_form: bool) -> Iterator[tuple[Key, Any]]:
    """The keys and values to write, with each `grid_search` moved to `search.space`.

    A free-form block, such as `env.args`, may hold grids at any depth.
    """
    if (grid := _grid(value)) is not None and not any("." in part for part in key):
        yield ("search", "space", ".".join(key)), {"grid": grid}
    elif (
        is_free_form
        and isinstance(value, dict)
        and "grid_search" in str(value)
        and all(isinstance(name, str) for name in value)
    ):
        for name, each in value.items():
            yield from _with_grids_in_search((*key, name), each, is_free_form)
    else:
        yield key, value


def _grid(value: Any) -> Any:
    return value.get("grid_search") if isinstance(value, dict) else None


def _square(layer: Any) -> Any:
    """RLlib gives a kernel as [height, width]."""
    if not isinstance(layer, list):
        return layer
    return [part[0] if isinstance(part, list) and len(set(part)) == 1 else part for part in layer]
