"""Lets users' code reach the live environments, wherever RLlib would hand it a stand-in."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from ray.rllib.env.env_context import EnvContext

from harness.config import variables
from harness.envs.adapters import EnvAdapter, layers_of
from harness.rllib.env import TRIAL_SPEC
from harness.runners.actor import RunnerCalls

T = TypeVar("T")


class LiveEnvRunner(RunnerCalls):
    """The methods that reach environments, for the runners of both stacks."""

    config: Any

    def apply(self, func: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        """What `foreach_env_runner` calls. RLlib's own exits on an error, which hides the error."""
        return func(self, *args, **kwargs)

    def foreach_env(self, func: Callable[[Any], T]) -> list[T]:
        return [func(users_env(each)) for each in self.rollout_worker.live_envs()]

    def foreach_env_with_context(self, func: Callable[[Any, EnvContext], T]) -> list[T]:
        return [func(users_env(each), context_of(each)) for each in self.rollout_worker.live_envs()]

    def remake_envs(self) -> None:
        """What `make_env()` does: new environments from the runner's `config.env_config`."""
        args = {key: value for key, value in self.config.env_config.items() if key != TRIAL_SPEC}
        self.rollout_worker.remake_envs(variables.as_written(args))


class LiveEnvs:
    """RLlib's vector of stand-ins, which its sampler steps, with the live ones as its members."""

    def __init__(self, stand_ins: Any, runner: LiveEnvRunner) -> None:
        self.stand_ins, self._runner = stand_ins, runner

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "stand_ins"), name)

    @property
    def unwrapped(self) -> "LiveEnvs":
        return self

    @property
    def envs(self) -> list[Any]:
        return self._runner.foreach_env(lambda env: env)

    @property
    def num_envs(self) -> int:
        return len(self.envs)

    def close(self) -> None:
        """The trainer closes the live ones, and the stand-ins hold nothing."""

    def get_sub_environments(self, as_dict: bool = False) -> Any:
        return dict(enumerate(self.envs)) if as_dict else self.envs

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        found = (getattr(_holder(env, name), name) for env in self.envs)
        return tuple(each(*args, **kwargs) if callable(each) else each for each in found)

    get_attr = call

    def set_attr(self, name: str, values: Any) -> None:
        """As in Gymnasium, a list or tuple has a value for each environment."""
        each = values if isinstance(values, list | tuple) else [values] * self.num_envs
        for env, value in zip(self.envs, each, strict=True):
            setattr(_holder(env, name), name, value)


def users_env(adapter: EnvAdapter) -> Any:
    """Code for RLlib expects `unwrapped`, which a class with no base lacks."""
    if not hasattr(adapter.env, "unwrapped"):
        with suppress(AttributeError):
            adapter.env.unwrapped = adapter.env
    return adapter.env


def context_of(adapter: EnvAdapter) -> EnvContext:
    config = adapter.config
    return EnvContext(
        dict(config), config.worker_index, config.vector_index, num_workers=config.num_workers
    )


def _holder(env: Any, name: str) -> Any:
    """The innermost layer that has an attribute."""
    return next((each for each in reversed(list(layers_of(env))) if hasattr(each, name)), env)
