"""Shows hooks the RLModule stack's episodes as RLlib would make them from the environment itself.

A view shares its rewards, infos and `custom_data` with the sampler's episode, so what a hook writes
there takes effect.
"""

import copy
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.env.utils.infinite_lookback_buffer import InfiniteLookbackBuffer
from ray.rllib.utils import force_list
from ray.rllib.utils.spaces.space_utils import batch

from harness.envs.layout import EnvLayout
from harness.errors import TrialError
from harness.rllib.env import AgentStep, History, learned_rewards
from harness.rllib.names import own_name

_HOOKS = ("episode_created", "episode_start", "episode_step", "episode_end", "sample_end")


class EpisodeViews:
    def __init__(self, layout: EnvLayout, callbacks: Sequence[Any]) -> None:
        self._layout = layout
        self.histories: dict[str, History] = {}
        """By the id of each episode that has started, until the learner has all of it."""
        for each in callbacks:
            for name in (f"on_{hook}" for hook in _HOOKS):
                if getattr(type(each), name) is not getattr(RLlibCallback, name):
                    setattr(each, name, partial(self._call, getattr(each, name)))

    def for_learning(self, episodes: Sequence[Any]) -> list[Any]:
        """Copies with the rewards to learn from. Connectors may change them, unseen by hooks."""
        copies = []
        for episode in episodes:
            history = self.histories[episode.id_]
            copies.append(copied := copy.copy(episode))
            copied.agent_episodes = {
                agent: _learners_copy(each, history.agents[agent])
                for agent, each in episode.agent_episodes.items()
            }
        for episode in episodes:
            if episode.is_done:
                del self.histories[episode.id_]
        return [each for each in copies if each.agent_episodes]

    def _call(self, hook: Callable[..., None], **arguments: Any) -> None:
        if "episode" in arguments:
            arguments["episode"] = self._view(arguments["episode"])
        for name in arguments.keys() & {"samples", "prev_episode_chunks"}:
            arguments[name] = list(map(self._view, arguments[name]))
        if self._layout.is_single_agent and "rl_module" in arguments:
            (arguments["rl_module"],) = arguments["rl_module"].values()
        hook(**arguments)

    def _view(self, episode: Any) -> Any:
        history = self.histories.get(episode.id_) or History()
        agents = {
            agent: self._agent_view(each, history.agents[agent])
            for agent, each in episode.agent_episodes.items()
        }
        if not self._layout.is_single_agent:
            return _MultiAgentView(episode, agents, history)
        view = next(iter(agents.values())) if agents else SingleAgentEpisode()
        view.id_, view._custom_data = episode.id_, episode.custom_data
        view.agent_id = view.module_id = view.multi_agent_episode_id = None
        return view

    def _agent_view(self, episode: Any, steps: list[AgentStep]) -> Any:
        policy = self._layout.policies[own_name(self._layout, episode.module_id)]
        view, codec = copy.copy(episode), policy.env_observations
        # Observations with lists of varying length cannot be stacked.
        stacks = episode.is_numpy and not codec.lists
        view.observations = _Column(episode.observations, steps, episode.t, "observation", stacks)
        view.actions = _Column(episode.actions, steps, episode.t, "action", episode.is_numpy)
        view.observation_space, view.action_space = codec.space, policy.actions.space
        return view


class _Column(InfiniteLookbackBuffer):
    """One field of an agent's steps up to step `last`, gathered only if a hook reads it."""

    def __init__(
        self, like: Any, steps: list[AgentStep], last: int, field: str, stacks: bool
    ) -> None:
        self._steps, self._stop, self._field = steps, last + 1, field
        self._count = like.len_incl_lookback()
        self.lookback, self.finalized = like.lookback, stacks

    @cached_property
    def data(self) -> Any:
        steps = self._steps[self._stop - self._count : self._stop]
        values = [getattr(step, self._field) for step in steps]
        return batch(values) if self.finalized else values

    def len_incl_lookback(self) -> int:
        return self._count

    def set(self, *arguments: Any, **options: Any) -> None:
        raise TrialError(
            f"A callback changes an episode's {self._field}s, but the network takes them encoded. "
            "Make the change in an env.wrappers entry, or in a connector."
        )


class _MultiAgentView(MultiAgentEpisode):
    def __init__(self, episode: Any, agents: dict[Hashable, Any], history: History) -> None:
        for name in MultiAgentEpisode.__slots__:
            setattr(self, name, getattr(episode, name))
        self.agent_episodes, self._history = agents, history
        self._hanging_actions_end = {
            agent: history.waiting_actions.get(agent, action)
            for agent, action in episode._hanging_actions_end.items()
        }

    def get_infos(self, indices: Any = None, agent_ids: Any = None, **options: Any) -> Any:
        """One step's infos also answer for `__common__`, and for ids that did not observe."""
        infos = super().get_infos(indices, agent_ids, **options)
        step = self.env_t + 1 + indices if isinstance(indices, int) else -1
        if isinstance(indices, int) and indices >= 0:
            step = self.env_t_started + indices
        if options or not 0 <= step < len(self._history.infos):
            return infos
        whole = self._history.infos[step]
        if agent_ids is None:
            return _Infos(infos, whole)
        return {agent: whole[agent] for agent in force_list(agent_ids) if agent in whole} | infos


class _Infos(dict[Hashable, Any]):
    """A loop over it finds only what RLlib keeps, as code that was written for RLlib expects."""

    def __init__(self, kept: Mapping[Hashable, Any], whole: Mapping[Hashable, Any]) -> None:
        super().__init__(kept)
        self._whole = whole

    def __missing__(self, key: Hashable) -> Any:
        return self._whole[key]

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or key in self._whole

    def get(self, key: Hashable, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401


def _learners_copy(episode: Any, steps: list[AgentStep]) -> Any:
    def copy_of(buffer: Any) -> Any:
        copied = copy.copy(buffer)
        copied.data = copy.copy(buffer.data)
        return copied

    copied = copy.copy(episode)
    for name in ("observations", "infos", "actions", "rewards"):
        setattr(copied, name, copy_of(getattr(episode, name)))
    outputs = episode.extra_model_outputs.items()
    copied.extra_model_outputs = {key: copy_of(buffer) for key, buffer in outputs}
    rewards = np.asarray(episode.rewards.data, np.float64)
    copied.rewards.data = learned_rewards(
        rewards, steps[episode.t + 1 - len(rewards) : episode.t + 1]
    )
    return copied
