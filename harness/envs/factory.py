"""Builds the environment that `env.source` names, and chooses its adapter."""

import inspect
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import gymnasium

from harness import invocation, usercode
from harness.config.settings import Env, Wrapper
from harness.envs.adapters import (
    SINGLE_AGENT,
    ArrayEnv,
    EnvAdapter,
    PettingZooAECAdapter,
    PettingZooParallelAdapter,
    SingleAgentAdapter,
)
from harness.envs.arguments import EnvConfig, keys_of_class
from harness.envs.batched.adapter import OneWorldAdapter
from harness.envs.batched.worlds import Worlds, is_batched
from harness.envs.gymnasium_team import GymnasiumTeamAdapter, team_keys
from harness.errors import ConfigError, EnvError
from harness.runs.files import sources
from harness.seeding import seeded_globally
from harness.spaces.masks import MASK
from harness.wording import closest

BUILT_IN = {"airnet": "harness.envs.airnet:make"}
_CONFIG_NAMES = {"config", "env_config", "cfg", "conf", "env_context", "env_ctx"}


def make(settings: Env, config: EnvConfig, task_keys: Collection[str] = ()) -> EnvAdapter:
    """A new instance of the user's environment, in its wrappers.

    Those of the `task_keys` that a class's `set_task` takes need not fit its constructor too.
    """
    build = _builder(BUILT_IN.get(settings.source, settings.source), settings.batched is True)
    with usercode.user_code_errors(f"env.source: building {settings.source} failed."):
        args = dict(dict.items(config))
        if told := keys_of_class(build, task_keys):
            parameters = inspect.signature(build).parameters
            if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
                args = {k: v for k, v in args.items() if k in parameters or k not in told}
        if _takes_config(build, args):
            env = build(config)
        else:
            env = build(**args)
            config.unread -= args.keys() & inspect.signature(build).parameters
            config.note_copied(args)
    for number, wrapper in enumerate(settings.wrappers):
        env = _wrapped(env, wrapper, f"env.wrappers.{number}")
    with usercode.user_code_errors("The environment raised an exception."):
        if settings.batched is True or (settings.batched and is_batched(env)):
            adapter: EnvAdapter = OneWorldAdapter(Worlds(env, settings))
        elif isinstance(env, gymnasium.vector.VectorEnv) or hasattr(type(env), "step_wait"):
            raise ConfigError("env.batched is false, but env.source gives a VectorEnv. Write auto.")
        elif settings.autoreset != "auto":
            raise ConfigError("env.autoreset is only for a batched environment. Remove it.")
        else:
            adapter = adapter_for(env, settings.mask_key)
    adapter.config = config
    return adapter


def _wrapped(env: Any, wrapper: Wrapper, setting: str) -> Any:
    wrap = usercode.load(wrapper.source, setting)
    with usercode.user_code_errors(f"{setting}: applying {wrapper.source} failed."):
        wrapped = wrap(env, **sources.arguments(wrapper.args))
    if not (hasattr(wrapped, "step") or hasattr(wrapped, "step_arrays")):
        raise ConfigError(f"{setting}: {wrapper.source} gave {wrapped!r:.60}, not an environment.")
    if hasattr(wrapped, "num_envs") and not hasattr(env, "num_envs"):
        raise ConfigError(f"{setting}: {wrapper.source} makes a vector environment. Remove it.")
    return wrapped


def adapter_for(env: Any, mask_key: str = MASK) -> EnvAdapter:
    ancestors = type(getattr(env, "unwrapped", env)).__mro__
    kinds = {kind.__name__ for kind in ancestors}
    if hasattr(env, "step_arrays"):
        if not isinstance(env, ArrayEnv):
            raise EnvError("An environment with step_arrays() needs reset_arrays() and seats too.")
        return EnvAdapter(env)
    if not (hasattr(env, "reset") and hasattr(env, "step")):
        raise EnvError(f"env.source gave {env!r:.60}, which has no reset() and step().")
    if "MultiAgentEnv" in kinds:
        return EnvAdapter(env)
    if hasattr(env, "agent_iter"):
        return PettingZooAECAdapter(env)
    if callable(getattr(env, "observation_space", None)):
        return PettingZooParallelAdapter(env)
    is_from_gym = any(kind.__module__.split(".")[0] in ("gym", "gymnasium") for kind in ancestors)
    # A user's own class that is called Env may be single-agent or multi-agent.
    names_agents = any(hasattr(env, name) for name in ("possible_agents", "observation_spaces"))
    if "Env" not in kinds or (not is_from_gym and (names_agents or _observes_by_agent(env))):
        return EnvAdapter(env)
    keys = team_keys(env, mask_key)
    return GymnasiumTeamAdapter(env, keys, mask_key) if keys else SingleAgentAdapter(env)


def _observes_by_agent(env: Any) -> bool:
    """Whether reset() gives a dict that is not one observation of a Dict space."""
    with seeded_globally(0):
        first = SingleAgentAdapter(env).reset(0).observations[SINGLE_AGENT]
    space = getattr(env, "observation_space", None)
    fields = getattr(space, "spaces", space)
    if not isinstance(first, Mapping):
        return False
    return not isinstance(fields, Mapping) or first.keys() != fields.keys()


def _builder(source: str, as_vector: bool) -> Callable[..., Any]:
    location, _, name = source.rpartition(":")
    if source.endswith(".py"):
        raise ConfigError(f"env.source: name the class or function too: {source}:MyEnv")
    if location.endswith(".py") and name and not name.isidentifier():
        usercode.load_module(location, "env.source")  # It registers that Gymnasium id.
        return partial(_from_registry, name, as_vector)
    if location.endswith(".py") or (location and name.isidentifier()):
        found = usercode.load(source, "env.source")
        if inspect.ismodule(found):
            return _from_module(found)
        if not callable(found):
            raise ConfigError(f"env.source: {source} is not a class or function.")
        return found
    if all(part.isidentifier() for part in source.split(".")) and not _is_registered(source):
        with usercode.user_code_errors(f"env.source: importing {source} failed."):
            return _from_module(usercode.import_module(source, "env.source"))
    return partial(_from_registry, source, as_vector)


def _is_registered(name: str) -> bool:
    return any(spec.name == name for spec in gymnasium.registry.values())


def _from_registry(name: str, as_vector: bool, /, **args: Any) -> Any:
    try:
        if as_vector:
            return gymnasium.make_vec(name, **args)
        return gymnasium.make(name, disable_env_checker=True, **args)
    except TypeError as error:
        if as_vector or "'num_envs'" not in str(error):
            raise
        raise ConfigError(f"env.args.num_envs needs env.batched: true, for {name}.") from None
    except gymnasium.error.Error as error:
        text = f"env.source: Gymnasium cannot make {name}: {error}"
        if isinstance(error, gymnasium.error.DependencyNotInstalled) and invocation.is_compose():
            text += "\n  Fix: in Docker, add the package to user/requirements.txt instead."
        raise ConfigError(text) from None


def _from_module(module: Any) -> Callable[..., Any]:
    for name in ("parallel_env", "env"):
        if callable(build := getattr(module, name, None)):
            return build
    raise ConfigError(
        f"env.source: {module.__name__} has no parallel_env or env, as a PettingZoo module has. "
        f"Name the class: {module.__name__}:MyEnv"
    )


def _takes_config(build: Callable[..., Any], args: dict[str, Any]) -> bool:
    """Whether `build` takes `env.args` as one config dict, rather than as keyword arguments."""
    signature = inspect.signature(build)
    named = [
        parameter
        for parameter in signature.parameters.values()
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
    ]
    if named and named[0].name in _CONFIG_NAMES and named[0].name not in args:
        return True
    try:
        signature.bind(**args)
    except TypeError as error:
        if len(named) == 1 and not isinstance(named[0].default, int | float | str):
            return True
        valid = list(signature.parameters)
        wrong = next((key for key in args if key not in valid), None)
        if wrong is None:
            raise ConfigError(f"env.args: {error}.") from None
        close = closest(wrong, valid)
        hint = f"Did you mean {close}?" if close else f"It takes: {', '.join(valid) or 'none'}."
        raise ConfigError(
            f"env.args.{wrong} is not an argument of the environment. {hint}"
        ) from None
    return False
