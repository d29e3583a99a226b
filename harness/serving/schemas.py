"""The request and response bodies, and the validation of a step against the spaces."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Annotated, Any

import numpy as np
from gymnasium import spaces
from pydantic import BaseModel, ConfigDict, Field, StringConstraints, model_validator

from harness.envs.adapters import ALL, DictStep
from harness.errors import EnvError
from harness.sampling.external_episodes import ExternalEpisodes
from harness.spaces.canonical import Repeated
from harness.spaces.masks import MASK, mask_in

MAX_AGENTS, MAX_DEPTH, MAX_KEY_LENGTH = 10_000, 32, 200
MAX_MAGNITUDE = 1e15
"""The largest number accepted. Its square fits in float32, so it cannot make a loss infinite."""
AgentId = Annotated[str, StringConstraints(min_length=1, max_length=MAX_KEY_LENGTH)]
Reward = Annotated[float, Field(ge=-MAX_MAGNITUDE, le=MAX_MAGNITUDE)]


class RequestError(Exception):
    def __init__(self, status: int, field: str | None, text: str) -> None:
        super().__init__(text)
        self.status, self.field = status, field


class Message(BaseModel):
    model_config = ConfigDict(
        extra="forbid", strict=True, allow_inf_nan=False, use_attribute_docstrings=True
    )

    @model_validator(mode="before")
    @classmethod
    def _has_a_bounded_form(cls, body: Any) -> Any:
        """Later steps recurse, join nested keys, and describe each wrong entry."""
        for depth, values in enumerate(_levels(body)):
            objects = [each for each in values if type(each) is dict]
            if depth > MAX_DEPTH:
                raise ValueError(f"it may be nested {MAX_DEPTH} deep")
            if depth < 2 and max(map(len, objects), default=0) > MAX_AGENTS:
                raise ValueError(f"it may have {MAX_AGENTS:,} agents")
            if max(map(len, chain.from_iterable(objects)), default=0) > MAX_KEY_LENGTH:
                raise ValueError(f"a key may have {MAX_KEY_LENGTH} characters")
        return body


class Start(Message):
    episode_id: Annotated[str, StringConstraints(pattern=r"^[\w-][\w.-]{0,99}$")] | None = None
    """Default: the server makes one."""


class Started(Message):
    episode_id: str


class Step(Message):
    """What has happened since the last actions."""

    observations: dict[AgentId, Any]
    """By agent id. Each of these agents gets an action, unless it is done."""
    rewards: dict[AgentId, Reward] = {}
    terminated: dict[AgentId, bool] = {}
    """Agents whose episode has terminated."""
    truncated: dict[AgentId, bool] = {}
    """Agents whose episode was cut short. Their last value is bootstrapped."""
    infos: dict[AgentId, dict[str, Any]] = {}
    """Numbers become metrics, and an `action_mask` is honoured."""


class End(Step):
    observations: dict[AgentId, Any] = {}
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


def checked(message: Step, episodes: ExternalEpisodes, is_first: bool) -> DictStep:
    """The request as a step. Raises a RequestError that names the field if it is invalid."""
    for name in Step.model_fields:
        if ALL in getattr(message, name):
            raise RequestError(
                422, f"{name}.{ALL}", f"{ALL} is not an agent. The route /end ends an episode."
            )
    is_end, is_cut = isinstance(message, End), getattr(message, "cut_short", False)
    parts = {name: getattr(message, name) for name in DictStep._fields}
    parts["terminated"] = message.terminated | {ALL: is_end and not is_cut}
    parts["truncated"] = message.truncated | {ALL: is_cut}
    step = DictStep(**parts)
    left_out: dict[str, Any] = dict.fromkeys({"rewards", "infos"} - message.model_fields_set)
    agents = [*{**message.rewards, **message.observations}]
    _check(step._replace(**left_out), agents, episodes, is_first)
    return step


def plain(action: Any) -> Any:
    if isinstance(action, dict):
        return {str(key): plain(value) for key, value in action.items()}
    return list(map(plain, action)) if isinstance(action, tuple) else action.tolist()


def _check(step: DictStep, agents: list[str], episodes: ExternalEpisodes, is_first: bool) -> None:
    """All of the agents at once, which is quick, and then by halves to find the one at fault."""
    try:
        _check_together(step, agents, episodes, is_first)
    except EnvError as error:
        if half := len(agents) // 2:
            for part in (agents[:half], agents[half:]):
                _check(step, part, episodes, is_first)
        agent = agents[0]
        field = f"{'observations' if agent in step.observations else 'rewards'}.{agent}"
        key = episodes.layout.mask_key
        is_of_mask = (key in str(error) or MASK in str(error)) and ": observation" not in str(error)
        if is_of_mask and mask_in(step.observations.get(agent), None, key) is None:
            field = f"infos.{agent}.{key}"
        raise RequestError(422, field, str(error)) from None


def _check_together(
    step: DictStep, agents: list[str], episodes: ExternalEpisodes, is_first: bool
) -> None:
    """An error names the first agent, so `_check` narrows the list down to one."""
    layout, by_policy = episodes.layout, defaultdict[str, list[Any]](list)
    observations: dict[Any, Any] = {}
    masks, infos = [], step.infos or {}
    for agent in agents:
        policy = episodes.policy_of(agent)
        if agent in step.observations:
            observations[agent] = observation = step.observations[agent]
            by_policy[policy].append(observation)
            if layout.policies[policy].masked is not False:
                masks.append(mask_in(observation, infos.get(agent), layout.mask_key))
    # NumPy would give every number as much room as the longest text among them.
    for name, values in (("observation", observations), (layout.mask_key, masks)):
        if any(str in set(map(type, level)) for level in _levels(values)):
            raise EnvError(f"Agent {agents[0]}: {name} holds text, and must hold only numbers.")
    rewards = step.rewards and {}  # Only whether there are any: `Reward` has checked each.
    episodes.check(step._replace(observations=observations, rewards=rewards), is_first)
    for policy, values in by_policy.items():
        space = layout.policies[policy].env_observations.space
        for text in _out_of_bounds(space, values, "observation"):
            raise EnvError(f"Agent {agents[0]}: {text}.")


def _levels(value: Any) -> Iterator[list[Any]]:
    """The values at each depth of parsed JSON."""
    level = [value]
    while level:
        yield level
        if not {list, dict} & set(map(type, level)):
            return
        inner = (v.values() if type(v) is dict else v for v in level if type(v) in (list, dict))
        level = list(chain.from_iterable(inner))


def _out_of_bounds(space: spaces.Space[Any], values: Sequence[Any], field: str) -> Iterator[str]:
    """A message for each part that is out of bounds. The values must have the space's shape."""
    if isinstance(space, Repeated):
        items = list(chain.from_iterable(values))
        yield from _out_of_bounds(space.child_space, items, f"{field}[]")
    elif isinstance(space, spaces.Dict):
        for key, child in space.spaces.items():
            yield from _out_of_bounds(child, [each[key] for each in values], f"{field}.{key}")
    elif isinstance(space, spaces.Tuple):
        for at, child in enumerate(space.spaces):
            yield from _out_of_bounds(child, [each[at] for each in values], f"{field}[{at}]")
    elif isinstance(space, spaces.Box | spaces.MultiBinary) and values:
        low, high = (space.low, space.high) if isinstance(space, spaces.Box) else (0, 1)
        numbers = np.array([np.ravel(each) for each in values], float).reshape(-1, *space.shape)
        # A float32 bound and the client's float64 may differ in the last digits.
        slack = 1e-6 * np.abs(numbers)
        if (outside := (numbers + slack < low) | (numbers - slack > high)).any():
            yield f"{field} holds {numbers[outside].flat[0]:g}, which is outside {space}"
        if (np.abs(numbers) > MAX_MAGNITUDE).any():
            yield f"{field} holds a number beyond {MAX_MAGNITUDE:g}"
