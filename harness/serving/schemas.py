"""The request and response bodies, and the validation of a step against the spaces."""

from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np
from gymnasium import spaces
from pydantic import BaseModel, ConfigDict, Field, StringConstraints

from harness.envs.adapters import ALL, DictStep
from harness.errors import EnvError
from harness.sampling.external_episodes import ExternalEpisodes
from harness.spaces.canonical import Repeated
from harness.spaces.masks import MASK

MAX_AGENTS = 10_000
MAX_MAGNITUDE = 1e12
"""The largest number accepted. Its square fits in float32, so it cannot make a loss infinite."""
AgentId = Annotated[str, StringConstraints(min_length=1, max_length=200)]
Reward = Annotated[float, Field(ge=-MAX_MAGNITUDE, le=MAX_MAGNITUDE)]
Bounded = Field(max_length=MAX_AGENTS)


class RequestError(Exception):
    def __init__(self, status: int, field: str | None, text: str) -> None:
        super().__init__(text)
        self.status, self.field = status, field


class Message(BaseModel):
    model_config = ConfigDict(
        extra="forbid", strict=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


class Start(Message):
    episode_id: Annotated[str, StringConstraints(pattern=r"^[\w-][\w.-]{0,99}$")] | None = None
    """Default: the server makes one."""


class Started(Message):
    episode_id: str


class Step(Message):
    """What has happened since the last actions."""

    observations: Annotated[dict[AgentId, Any], Bounded]
    """By agent id. Each of these agents gets an action, unless it is done."""
    rewards: Annotated[dict[AgentId, Reward], Bounded] = {}
    terminated: Annotated[dict[AgentId, bool], Bounded] = {}
    """Agents whose episode has terminated."""
    truncated: Annotated[dict[AgentId, bool], Bounded] = {}
    """Agents whose episode was cut short. Their last value is bootstrapped."""
    infos: Annotated[dict[AgentId, dict[str, Any]], Bounded] = {}
    """Numbers become metrics, and an `action_mask` is honoured."""


class End(Step):
    observations: Annotated[dict[AgentId, Any], Bounded] = {}
    """The final observations. They matter only to an episode that is cut short."""
    cut_short: bool = False
    """Whether a time limit ended it, rather than its own rules."""


class Actions(Message):
    actions: dict[str, Any]


class Health(Message):
    status: str
    open_episodes: int


class ErrorResponse(Message):
    error: str
    field: str | None
    """The part of the request that is at fault, such as `observations.ac_0`."""


def checked(message: Step, episodes: ExternalEpisodes) -> DictStep:
    """The request as a step. Raises a RequestError that names the field if it is invalid."""
    for name in Step.model_fields:
        if ALL in getattr(message, name):
            raise RequestError(
                422, f"{name}.{ALL}", f"{ALL} is not an agent. The route /end ends an episode."
            )
    step = DictStep(*(getattr(message, name) for name in DictStep._fields))
    is_end, is_cut = isinstance(message, End), getattr(message, "cut_short", False)
    step = step._replace(
        terminated={**step.terminated, ALL: is_end and not is_cut},
        truncated={**step.truncated, ALL: is_cut},
    )
    for name in ("rewards", "observations"):
        for agent, value in getattr(message, name).items():
            field = f"{name}.{agent}"
            try:
                policy = episodes.layout.policies[episodes.policy_of(agent)]
                if name == "observations":
                    is_done = is_end or step.terminated.get(agent) or step.truncated.get(agent)
                    episodes.check(DictStep({agent: value}, {}, {agent: is_done}, {}, step.infos))
                    for text in _out_of_bounds(policy.env_observations.space, value, "observation"):
                        raise EnvError(f"Agent {agent}: {text}.")
            except EnvError as error:
                if MASK in str(error) and MASK in message.infos.get(agent, ()):
                    field = f"infos.{agent}.{MASK}"
                raise RequestError(422, field, str(error)) from None
    return step


def plain(action: Any) -> Any:
    if isinstance(action, dict):
        return {str(key): plain(value) for key, value in action.items()}
    return list(map(plain, action)) if isinstance(action, tuple) else action.tolist()


def _out_of_bounds(space: spaces.Space[Any], value: Any, field: str) -> Iterator[str]:
    """A message for each part that is out of bounds. The value must have the space's shape."""
    if isinstance(space, Repeated):
        for place, item in enumerate(value):
            yield from _out_of_bounds(space.child_space, item, f"{field}[{place}]")
    elif isinstance(space, spaces.Dict):
        for key, child in space.spaces.items():
            yield from _out_of_bounds(child, value[key], f"{field}.{key}")
    elif isinstance(space, spaces.Tuple):
        for place, child in enumerate(space.spaces):
            yield from _out_of_bounds(child, value[place], f"{field}[{place}]")
    elif isinstance(space, spaces.Box | spaces.MultiBinary):
        low, high = (space.low, space.high) if isinstance(space, spaces.Box) else (0, 1)
        numbers = np.reshape(np.asarray(value, np.float64), space.shape)
        # A float32 bound and the client's float64 may differ in the last digits.
        slack = 1e-6 * np.abs(numbers)
        if (outside := (numbers + slack < low) | (numbers - slack > high)).any():
            yield f"{field} holds {numbers[outside].flat[0]:g}, which is outside {space}"
        if (np.abs(numbers) > MAX_MAGNITUDE).any():
            yield f"{field} holds a number beyond {MAX_MAGNITUDE:g}"
