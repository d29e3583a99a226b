"""The names by which RLlib knows policies and agents."""

from collections.abc import Hashable
from typing import Any

from ray.rllib.core import DEFAULT_MODULE_ID

from harness.envs.layout import SHARED, EnvLayout


class Alias(str):
    """An agent's id that is not the environment's, and so carries its policy."""

    policy: str


def alias(text: str, policy: str) -> Alias:
    made = Alias(text)
    made.policy = policy
    return made


def policy_of(layout: EnvLayout, agent: Hashable) -> str:
    return agent.policy if isinstance(agent, Alias) else layout.mapping.policy_of(agent)


def rllib_id(layout: EnvLayout, policy: str) -> str:
    """A single agent's policy is RLlib's default one, unless the YAML names it."""
    return DEFAULT_MODULE_ID if layout.is_single_agent and policy == SHARED else policy


def own_name(layout: EnvLayout, policy_id: str) -> str:
    """The inverse of `rllib_id`."""
    return SHARED if policy_id == DEFAULT_MODULE_ID and SHARED in layout.policies else policy_id


def either_id(layout: EnvLayout, name: str) -> str:
    """RLlib's id for a policy that users' code asks for by our name or by RLlib's."""
    return rllib_id(layout, own_name(layout, name))


def rllib_id_of(layout: EnvLayout, agent: Hashable, *_: Any, **__: Any) -> str:
    """RLlib's `policy_mapping_fn`."""
    return rllib_id(layout, policy_of(layout, agent))
