"""Environments and callbacks that run unchanged in stock RLlib, to see what hooks are shown."""

import numpy as np
from gymnasium import Env
from gymnasium.spaces import Box, Dict, Discrete
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.env.multi_agent_env import MultiAgentEnv


class Lift(Env):
    """Rises ten floors a step for five steps, and pays 3 for each. It writes over its array."""

    observation_space = Dict({"floor": Box(0, 100, (1,)), "side": Discrete(2)})
    action_space = Dict({"push": Box(-1, 1, (2,)), "switch": Discrete(3)})

    def __init__(self, config=None):
        self.floor = np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        self.floor[:] = 0
        return {"floor": self.floor, "side": 1}, {"began": 1}

    def step(self, action):
        self.floor += 10
        info = {"switch": int(action["switch"])}
        return {"floor": self.floor, "side": 1}, 3.0, False, self.floor[0] == 50, info


class Turns(MultiAgentEnv):
    """Two agents take four turns. Each step pays `a` 2 and `b` 5, whoever acts."""

    def __init__(self, config=None):
        super().__init__()
        self.tells_all = (config or {}).get("tells_all")
        self.agents = self.possible_agents = ["a", "b"]
        self.observation_spaces = dict.fromkeys("ab", Box(0, 10, (1,)))
        self.action_spaces = dict.fromkeys("ab", Discrete(2))

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return {"a": np.zeros(1, np.float32)}, {"a": {"t": 0}, "__common__": {"t": 0}}

    def step(self, actions):
        self.t += 1
        is_over = self.t == 4
        seen = {
            each: np.full(1, self.t, np.float32) for each in ("ab" if is_over else "ab"[self.t % 2])
        }
        infos = {
            each: {"t": self.t} for each in (*("ab" if self.tells_all else seen), "__common__")
        }
        rewards = {"a": 2.0, "b": 5.0} if self.t > 1 else {"a": 2.0}
        return seen, rewards, {"__all__": is_over}, {"__all__": False}, infos


class Notes(RLlibCallback):
    """Keeps what a function of each hook's arguments gives."""

    def __init__(self):
        self.notes = {"start": [], "step": [], "end": [], "sample": [], "trajectory": []}


class SingleEpisodes(Notes):
    def on_episode_start(self, *, episode, **kwargs):
        episode.custom_data["floors"] = []
        self.notes["start"].append(dict(episode.get_infos(-1)))

    def on_episode_step(self, *, episode, **kwargs):
        episode.custom_data["floors"].append(float(episode.get_observations(-1)["floor"][0]))
        is_same = episode.get_actions(-1)["switch"] == episode.get_infos(-1)["switch"]
        self.notes["step"].append((bool(is_same), episode.get_actions(-1)["push"].shape))

    def on_episode_end(self, *, episode, prev_episode_chunks, rl_module, env, env_index, **kwargs):
        chunks = [*prev_episode_chunks, episode]
        self.notes["end"].append(
            {
                "kinds": (type(episode).__name__, hasattr(rl_module, "compute_values")),
                "floors": episode.custom_data["floors"],
                "steps": sum(map(len, chunks)),
                "return": float(sum(each.get_return() for each in chunks)),
                "ending": (bool(episode.is_terminated), bool(episode.is_truncated)),
                "env": type(env.envs[env_index].unwrapped).__name__,
            }
        )

    def on_sample_end(self, *, samples, **kwargs):
        self.notes["sample"].append(
            [each.get_observations()["floor"][:, 0].tolist() for each in samples]
        )


class SingleBatches(Notes):
    def on_episode_end(self, *, episode, policies, **kwargs):
        self.notes["end"].append(
            (dict(episode.agent_rewards), list(episode.last_info_for()), list(policies))
        )

    def on_postprocess_trajectory(self, *, policy_id, postprocessed_batch, **kwargs):
        batch = postprocessed_batch
        switches = [info["switch"] for info in batch["infos"][1:]]
        is_same = batch["actions"][:-1, 2].tolist() == switches
        self.notes["trajectory"].append((policy_id, batch["obs"].tolist(), is_same))

    def on_sample_end(self, *, samples, **kwargs):
        self.notes["sample"].append(
            (type(samples).__name__, samples["default_policy"]["new_obs"][:, 0].tolist())
        )


class TeamEpisodes(Notes):
    def on_episode_step(self, *, episode, metrics_logger=None, **kwargs):
        if metrics_logger is None:
            self.notes["step"].append(
                [episode.last_info_for(key) for key in ("a", "b", "__common__")]
            )
        else:
            infos = episode.get_infos(-1)
            self.notes["step"].append([infos.get(key) for key in ("a", "b", "__common__")])
            seen = {agent: float(each[0]) for agent, each in episode.get_observations(-1).items()}
            self.notes["trajectory"].append((seen, sorted(infos)))

    def on_episode_end(self, *, episode, metrics_logger=None, **kwargs):
        total = episode.total_reward if metrics_logger is None else episode.get_return()
        self.notes["end"].append(float(total))


class AddsBonus(RLlibCallback):
    def on_episode_end(self, *, episode, metrics_logger=None, **kwargs):
        if metrics_logger is not None:
            episode.set_rewards(new_data=episode.get_rewards(-1) + 100, at_indices=-1)

    def on_postprocess_trajectory(self, *, postprocessed_batch, **kwargs):
        postprocessed_batch["rewards"][-1] += 100


class ChangesObservations(RLlibCallback):
    def on_episode_end(self, *, episode, metrics_logger=None, **kwargs):
        if metrics_logger is not None:
            episode.set_observations(new_data=episode.get_observations(0), at_indices=-1)

    def on_postprocess_trajectory(self, *, postprocessed_batch, **kwargs):
        postprocessed_batch["obs"][:] = 0


class Gates(Env):
    """Action 2 would pay 10, and the mask forbids it on odd steps. `where` says how it is given."""

    action_space = Discrete(3)

    def __init__(self, where="info"):
        self.where, self.observation_space = where, Box(0, 1, (1,))
        if where == "observation":
            self.observation_space = Dict({"odd": Box(0, 1, (1,)), "action_mask": Box(0, 1, (3,))})
        if where == "method":
            self.action_masks = self.mask

    def mask(self):
        return np.array([1, 1, 1 - self.t % 2], np.float32)

    def observe(self):
        odd = np.full(1, self.t % 2, np.float32)
        if self.where == "observation":
            return {"odd": odd, "action_mask": self.mask()}, {}
        return odd, {"action_mask": self.mask()} if self.where == "info" else {}

    def reset(self, *, seed=None, options=None):
        self.t = 1
        return self.observe()

    def step(self, action):
        is_illegal = not self.mask()[action]
        self.t += 1
        observation, info = self.observe()
        return observation, 10.0 * (action == 2), self.t == 7, False, info | {"illegal": is_illegal}
