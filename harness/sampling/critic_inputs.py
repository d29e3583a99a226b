"""Finds what an environment offers a central critic: its state, a fixed team, or neither."""

from dataclasses import replace

import numpy as np
from gymnasium import spaces

from harness.config import Experiment
from harness.envs.adapters import EnvAdapter
from harness.envs.spec import EnvLayout
from harness.envs.vector.env import MultiAgentVectorEnv
from harness.envs.vector.global_state import global_state_size
from harness.envs.vector.timestep import FIRST
from harness.sampling.actor import RandomActor
from harness.sampling.collector import Collector
from harness.seeding import seeded_globally
from harness.spaces.canonical import canonical
from harness.spaces.encoders import Encoding
from harness.spaces.observations import ObservationCodec

MAX_TEAM_INPUTS = 4096
"""The most numbers that a central critic gets as observations side by side."""
_TEAM_STEPS = 100


def with_critics(
    experiment: Experiment, layout: EnvLayout, adapter: EnvAdapter | None, seed: int
) -> EnvLayout:
    central = [n for n in layout.policies if experiment.settings_of(n).model.critic == "central"]
    if central and adapter and (state := adapter.state()) is not None:
        declared = getattr(adapter.env, "state_space", None)
        if declared is None:
            declared = spaces.Box(-np.inf, np.inf, np.shape(state))
        encoding = Encoding(experiment.env.scales_wide_bounds)
        layout = replace(layout, state=ObservationCodec(canonical(declared, "state"), encoding))
        assert layout.state
        layout.state.encode([state], lambda _: "The environment's state()")
    elif central and adapter and experiment.env.global_state == "auto":
        team = replace(layout, is_fixed_team=True)
        is_small = global_state_size(team) <= MAX_TEAM_INPUTS
        search = experiment.search  # PBT may copy a critic to a trial that has other agents.
        may_change = search.scheduler == "pbt" and any(p.startswith("env.") for p in search.space)
        if is_small and not may_change and not _do_agents_join(experiment, adapter, layout, seed):
            layout = team
    for name in central:
        layout.change(name, critic_inputs=global_state_size(layout))
    return layout


def _do_agents_join(
    experiment: Experiment, adapter: EnvAdapter, layout: EnvLayout, seed: int
) -> bool:
    """Whether random play meets an unknown agent, or one that begins twice in an episode."""
    team = {agent for policy in layout.all_policies.values() for agent in policy.agents}
    # Here the scripted policies play at random too, so that their agents are seen.
    layout = replace(layout, policies=layout.all_policies, fixed={})
    vector_env, rng = (
        MultiAgentVectorEnv([adapter], layout, experiment),
        np.random.default_rng(seed),
    )
    actors = {name: RandomActor(policy.actions, rng) for name, policy in layout.policies.items()}
    collector, waiting = Collector(vector_env, actors, experiment), set(team)
    with seeded_globally(seed):
        vector_env.reset(0, seed)
        for _ in range(_TEAM_STEPS):
            for name, timesteps in collector.observe().items():
                for slot in timesteps.slots[timesteps.step_types == FIRST].tolist():
                    agent = str(vector_env.env_batch.agent_in_slot(name, slot)[0])
                    if agent not in waiting:
                        return True
                    waiting.remove(agent)
            if collector.step(np.ones(1, bool)):
                vector_env.reset(0)
                waiting = set(team)
    return False
