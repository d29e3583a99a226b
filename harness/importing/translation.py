"""Translates an RLlib experiment key by key, then drops the settings that fail validation."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from harness.config import Experiment, presets, sweep, variables
from harness.config.document import Document, is_within, rnn_for, split
from harness.config.loading import InvalidSettings, expand, is_rllib_format
from harness.config.messages import Problem
from harness.config.yaml_io import Duplicate, Key, dump, read_file
from harness.errors import ConfigError
from harness.importing import keys, stacks, values

_SCORED = ("score", "stop.score")
_FILTERS = ("NoFilter", "MeanStdFilter", "ConcurrentMeanStdFilter")
_WITHOUT_COUNTERPART = (("max_failures", -1), ("checkpoint_freq", 0), ("checkpoint_frequency", 0))
"""Values that mean "for ever" and "never", of keys whose other values are copied."""
_NOT_SEARCHED = {"framework", "framework_str", "use_pytorch", "observation_filter", "model"}


class Translated(NamedTuple):
    text: str
    notes: list[str]


def translate(path: Path, name: str | None = None) -> Translated:
    duplicates: list[Duplicate] = []
    data, _ = read_file(path, duplicates, as_rllib=True)
    if data.keys() == {"trial"}:
        raise ConfigError(f"{path} is from a run of harness. Its settings are in experiment.yaml.")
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
    for place, key, text in duplicates:
        translator.drop(f"a key before {place}", f"{key} {text} As in RLlib, the last one counts")
    # RLlib fills in no variables, so a `${NAME}` is plain text.
    translator.experiment(str(chosen), variables.as_written({"rllib": named[chosen]})["rllib"])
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
        self._differences: list[str] = []
        self._policy_names = {"default_policy": "shared"}
        """Ours for each of RLlib's."""
        self._learners, self._is_new_stack, self._has_images = 1, False, False

    def drop(self, source: str, reason: str) -> None:
        self._dropped[reason].append(source)

    def experiment(self, name: str, spec: dict[str, Any]) -> None:
        config = dict(self._block("config", spec.get("config")))
        algorithm = spec.get("run") or ("APPO" if any("vtrace" in key for key in config) else "PPO")
        grid = values.grid(algorithm)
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
        self._learners, self._is_new_stack = stacks.learners(config), stacks.is_new(config)
        config = self._block("multiagent", config.pop("multiagent", None)) | config
        self._differences += stacks.differences(config, ours)
        self._whole_config(dict(config))
        self._stop(self._block("stop", spec.get("stop")))
        others = {k: v for k, v in spec.items() if k not in ("run", "env", "config", "stop")}
        others |= self._block("checkpoint_config", others.pop("checkpoint_config", None))
        for key, value in others.items():
            first = self._values.get("seeds", ("", [0]))[1]
            if not (key == "num_samples" and type(value) is int and 0 < value <= sweep.MAX_TRIALS):
                self._by_table(str(key), str(key), value, keys.EXPERIMENT)
            elif value > 1 and len(first) == 1 and type(first[0]) is int:
                self._values["seeds"] = key, list(range(first[0], first[0] + value))
            else:
                self.drop(key, "Repeats are seeds: list them in `seeds`")
        defaults = stacks.defaults(config, ours)
        if "checkpoint.every" in self._values:
            defaults["checkpoint.keep"] = "all"
        self._defaults = {k: v for k, v in defaults.items() if k not in self._values}
        self._values |= {path: ("", value) for path, value in self._defaults.items()}

    def result(self) -> Translated:
        while problems := _problems(document := self._document()):
            culprits = {
                ours: problem
                for problem in problems
                for ours in self._values
                if is_within(problem.path.removeprefix("search.space."), [ours])
            }
            if not culprits or "env.source" in culprits:
                raise ConfigError(f"{self._path} has no translation: {problems[0]}")
            for ours, problem in culprits.items():
                self.drop(self._values.pop(ours)[0] or ours, str(problem).rstrip("."))
            if "score" in culprits or "stop.score" in culprits:  # Neither is meant alone.
                self._values = {k: v for k, v in self._values.items() if k not in _SCORED}
        self._to_do += _unresolved(document.data)
        tree = {key: document.data[key] for key in Experiment.model_fields if key in document.data}
        return Translated(dump(tree, default_flow_style=None), self._notes())

    def _notes(self) -> list[str]:
        moved = [
            f"{source} -> {path}"
            for path, (source, _) in self._values.items()
            if source.startswith("evaluation_config")
            or (source and source.rpartition(".")[2] != path.rpartition(".")[2])
            if path not in _SCORED
        ]
        written = [path for path in self._defaults if path in self._values]
        notes = [f"Renamed: {', '.join(moved)}."] if moved else []
        if written:
            notes.append(f"Written, to keep RLlib's defaults: {', '.join(written)}.")
        notes += [f"Dropped {', '.join(names)}.\n  {why}." for why, names in self._dropped.items()]
        if "score" in self._values:
            source, metric = self._values["score"]
            self._differences.append(
                f"{source} is now stop.score with score: {metric}, so that metric also picks the "
                "best checkpoint."
            )
        if not any(path.startswith("stop.") for path in self._values):
            count = presets.values_of("rllib")["stop.iterations"]
            self._to_do.append(f"With no `stop`, training ends after {count} iterations.")
        notes += [f"Differs: {text}" for text in dict.fromkeys(self._differences)]
        return notes + [f"To do: {text}" for text in dict.fromkeys(self._to_do)]

    def _whole_config(self, config: dict[str, Any]) -> None:
        for key in config.keys() & stacks.unread_models(config):
            del config[key]
            self.drop(key, "RLlib's API stack for this config does not read it")
        to_train = config.get("policies_to_train")
        to_train = config.pop("policies_to_train") if isinstance(to_train, list) else None
        policies = config.pop("policies", None)
        overrides = config.get(name := "algorithm_config_overrides_per_module")
        overrides = self._block(name, config.pop(name)) if overrides else {}
        if self._has_images and not config.keys() & {stacks.OLD_MODEL, *stacks.NEW_MODEL}:
            config[stacks.OLD_MODEL] = {}
        self._config(config, "", "")
        self._policies(policies, to_train, overrides)
        if self._first_of("use_gae", config.get("use_gae")) is False:
            # The advantage is then the return less the value.
            self._put("use_gae", "training.lambda_", 1.0)

    def _stop(self, rules: dict[str, Any]) -> None:
        # RLlib's return counts every policy's rewards, and stop.return those that learn.
        has_opponents = any(path.endswith((".trainable", ".fixed")) for path in self._values)
        for path, goal in rules.items():
            source, setting = f"stop.{path}", keys.stop_for(path)
            metric = keys.metric_for(path, self._policy_names)
            if values.is_infinite(goal):
                self.drop(source, "It is never reached")
            elif setting and not (setting == "stop.return" and has_opponents):
                earlier = self._values.get(setting, ("", goal))[1]
                are_numbers = all(isinstance(each, int | float) for each in (earlier, goal))
                self._put(source, setting, min(earlier, goal) if are_numbers else goal)
            elif metric and "score" not in self._values:
                self._put(source, "score", metric)
                self._put(source, "stop.score", goal)
            else:
                self.drop(source, "stop.score is taken by another rule" if metric else keys.NO_RULE)

    def _config(self, config: dict[str, Any], source: str, at: str) -> None:
        """Translate a `config` block. For a policy's own, `source` and `at` are the prefixes of
        RLlib's keys and of our settings. The only policy has no `at`."""
        has_whole_episodes = config.get("batch_mode") == "complete_episodes"
        counts_steps = config.get("evaluation_duration_unit") == "timesteps"
        for key in sorted(config, key=lambda key: key in keys.OVERRULING):
            value, named, setting = config[key], f"{source}{key}", keys.CONFIG.get(key, "")
            if key in _NOT_SEARCHED:
                value = self._first_of(named, value)
            is_per_learner = key in stacks.PER_LEARNER or setting == "training.minibatch_size"
            if is_per_learner and self._learners > 1 and not values.is_unset(value):
                value = values.each_of(value, self._for_all_learners)
                self._differences.append(
                    f"{named} was for each of {self._learners} learners, and is now their total."
                )
            if key == "mini_batch_size_per_learner" and value is None:
                self.drop(named, "It is not set")
            elif key in (stacks.OLD_MODEL, *stacks.NEW_MODEL):
                self._model(self._block(named, values.model_fields(value)), f"{named}.", at)
            elif source and not setting.startswith(("training.", "model.")):
                self.drop(named, keys.REASONS.get(key, "A policy has only `model` and `training`"))
            elif key == "evaluation_config" and value:
                self._evaluation(named, self._block(named, value))
            elif key == "env_config" and values.grid(value):
                self._put(named, "env.args", value)
            elif key == "env_config":
                if isinstance(value, dict) and not all(isinstance(name, str) for name in value):
                    self._differences.append(f"The keys of {named} are now all text.")
                for name, each in self._block(named, value).items():
                    self._put(f"{named}.{name}", f"env.args.{name}", each)
            elif key in ("framework", "framework_str"):
                self._put(named, "framework", "tensorflow" if str(value)[:2] == "tf" else value)
            elif key == "use_pytorch":
                self._put(named, "framework", "torch" if value else "tensorflow")
            elif key == "observation_filter" and value in _FILTERS:
                self._put(named, "env.normalize", "MeanStd" in value)
            elif key == "seed" and value is not None:
                self._put(named, "seeds", values.grid(value) or [value])
            elif key in ("callbacks", "callbacks_class") and isinstance(value, str):
                self._callbacks(named, value)
            elif setting.endswith("fragment_length") and has_whole_episodes:
                self.drop(named, "With complete_episodes, no episode is cut")
            elif key == "evaluation_duration" and (counts_steps or value == "auto"):
                self.drop(named, keys.REASONS[key])
            else:
                self._by_table(named, key, value, keys.CONFIG, at)

    def _for_all_learners(self, size: Any) -> Any:
        return size * self._learners if type(size) in (int, float) else size

    def _model(self, model: dict[str, Any], source: str, at: str) -> None:
        given, model = model, stacks.dense_layers(model, self._has_images, self._is_new_stack)
        if model is not given:
            self._differences.append(
                f"{at}model.fcnet_hiddens now lists the dense layers that RLlib built: those of "
                "post_fcnet_hiddens or head_fcnet_hiddens too, and for images only those."
            )
        for key, value in model.items():
            if key == "lstm_use_prev_action_reward" and not values.is_unset(value):
                for part in ("action", "reward"):
                    self._put(source + key, f"{at}model.lstm_use_prev_{part}", value)
            elif key == "use_lstm" and not values.is_unset(value):
                self._put(source + key, f"{at}model.rnn", values.each_of(value, rnn_for))
            elif key == "custom_model" and value:
                self._custom_model(source + key, value, at)
            else:
                self._by_table(source + key, key, value, keys.MODEL, at)
        if model.get("conv_filters"):
            self._differences.append("conv_filters pad by half the kernel, in the last layer too.")
        if not values.is_unset(model.get("custom_options")):
            self._to_do.append("Have your model read custom_model_config, not custom_options.")

    def _policies(self, policies: Any, to_train: Any, overrides: dict[str, Any]) -> None:
        if isinstance(policies, list):
            policies = dict.fromkeys(map(str, policies))
        specs = policies if isinstance(policies, dict) else {}
        if policies and not specs:
            self.drop("policies", "It cannot be read. Write a block for each under `policies`")
        for name, spec in (specs or {"default_policy": None}).items():
            kind, own = _class_and_config(spec)
            ours = re.sub(r"[^A-Za-z0-9_-]", "_", str(name)).lstrip("_-") or "policy"
            at = f"policies.{ours}." if len(specs) > 1 else ""
            self._policy_names[str(name)] = ours if at else "shared"
            is_trained = to_train is None or name in to_train
            if at:
                self._put("", f"{at}agents", f"{ours}*")
                self._to_do.append(f"{at}agents is a guess. Write the glob of its agents' ids.")
            if at and "RandomPolicy" in str(kind):
                self._put(f"policies.{name}", f"{at}fixed", "random")
            elif at and not is_trained:
                self._put("policies_to_train", f"{at}trainable", False)
            elif not is_trained:
                self.drop("policies_to_train", "The only policy always learns")
            if kind and f"{at}fixed" not in self._values:
                self.drop(f"the class of policy {name}", keys.OWN_POLICY)
            self._config(self._block(f"policies.{name}", own), f"policies.{name}.", at)
            source = f"algorithm_config_overrides_per_module.{name}"
            self._config(self._block(source, overrides.pop(str(name), None)), f"{source}.", at)
        for name in overrides:
            self.drop(f"algorithm_config_overrides_per_module.{name}", "It names no policy")

    def _callbacks(self, source: str, name: str) -> None:
        reference = values.code_reference(name, self._path.parent)
        if reference.endswith((":RLlibCallback", ":DefaultCallbacks")):
            self.drop(source, "It is not set")
        elif ":" not in reference or reference.startswith("__main__:"):
            self.drop(source, keys.REASONS["callbacks"])
        else:
            self._put(source, "rllib.callbacks.callbacks_class", reference)

    def _env(self, env: Any, config: dict[str, Any]) -> None:
        names = values.grid(env) or [env]
        if env is None:
            self._to_do.append("The file names no environment. Write it in env.source.")
            names = [values.PLACEHOLDER]
        if not (isinstance(names, list) and all(name and isinstance(name, str) for name in names)):
            raise ConfigError(f"{self._path} must name its environment in `env`, not {env!r:.60}.")
        sources = [values.code_reference(name, self._path.parent) for name in names]
        self._to_do += stacks.to_do_for_env(sources, config)
        self._has_images = stacks.is_atari(sources, config)
        self._put("env", "env.source", {"grid_search": sources} if sources[1:] else sources[0])

    def _custom_model(self, source: str, name: Any, at: str) -> None:
        """It was written for RLlib, which gives a model the environment's own values."""
        reference = values.code_reference(str(name), self._path.parent)
        if not isinstance(name, str) or ":" not in reference or reference.startswith("__main__:"):
            self.drop(source, keys.REASONS["custom_model"])
            source, reference = "", values.PLACEHOLDER
        self._put(source, f"{at}model.custom", reference)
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
        if not (isinstance(grid := values.grid(value), list) and grid):
            return value
        self._to_do.append(f"{source} was a grid, and only its first entry is kept.")
        return grid[0]

    def _by_table(
        self, source: str, key: str, value: Any, table: dict[str, str], at: str = ""
    ) -> None:
        setting = table.get(key, "")
        if (key, value) in _WITHOUT_COUNTERPART:
            self.drop(source, keys.REASONS[key])
        elif values.is_unset(value, setting):
            self.drop(source, "It is not set")
        elif setting:
            self._put(source, at + setting, values.converted(value, setting))
        else:
            self.drop(source, keys.REASONS.get(key, keys.UNKNOWN))

    def _put(self, source: str, path: str, value: Any) -> None:
        if path in self._values and None in (values.grid(value) or ()):
            others = self._values.pop(path)[1]  # Where the grid leaves it unset, the other holds.
            options = (
                values.grid(others) or [others] if v is None else [v] for v in values.grid(value)
            )
            value = {"grid_search": [each for part in options for each in part]}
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
        if sources := values.grid(self._values["env.source"][1]):
            data["env"] = {"source": sources[0]} | data.get("env", {})
        return Document(data, source=str(self._path))


def _problems(document: Document) -> Sequence[Problem]:
    try:
        expand(document)
    except InvalidSettings as error:
        return error.problems
    return ()


def _with_grids_in_search(key: Key, value: Any, is_free_form: bool) -> Iterator[tuple[Key, Any]]:
    """The keys and values to write, with each `grid_search` moved to `search.space`.

    A free-form block, such as `env.args`, may hold grids at any depth.
    """
    if (grid := values.grid(value)) is not None and not any("." in part for part in key):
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


def _unresolved(tree: Any, at: Key = ()) -> Iterator[str]:
    """Tune would have resolved these, and no search can vary them."""
    if isinstance(tree, dict) and list(tree) in (["grid_search"], ["eval"]):
        yield f"{'.'.join(at)} is Tune's {min(tree)}, and would be passed on. Write one value."
    elif isinstance(tree, dict | list):
        for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from _unresolved(value, (*at, str(key)))


def _class_and_config(spec: Any) -> tuple[Any, Any]:
    """Of a policy, which is a PolicySpec's fields or a tuple of them."""
    if isinstance(spec, list) and len(spec) == 4:
        return spec[0], spec[3]
    if isinstance(spec, dict):
        return spec.get("policy_class"), spec.get("config")
    return None, spec
