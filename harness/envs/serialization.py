"""A layout as checkpoints and exports store it, and how a stored one bears on today's."""

from dataclasses import asdict, replace
from typing import Any

from harness.envs.layout import EnvLayout, PolicyMapping, PolicySpaces
from harness.errors import ConfigError
from harness.spaces.actions import ActionCodec, ActionEncoding
from harness.spaces.encoders import Encoding
from harness.spaces.json_form import MAX_NUMBERS, SpaceReader, space_from_json, space_to_json
from harness.spaces.observations import ObservationCodec
from harness.spaces.structure import Space, enclosing

# The fields that are stored as they are.
_OF_LAYOUT = "mask_key", "masks_in_infos", "needs_rewards"
_OF_POLICY = "previous_action", "previous_reward", "reward_unit", "masked", "critic_inputs"


def layout_to_json(layout: EnvLayout) -> dict[str, Any]:
    policies = {
        name: {
            "agents": list(layout.mapping.patterns[name]),
            "has_network": name in layout.policies,
            "observation_space": space_to_json(policy.env_observations.space),
            "action_space": space_to_json(policy.actions.space),
            "agent_action_spaces": {
                agent: space_to_json(own.space) for agent, own in policy.agent_actions.items()
            },
            "known_agents": list(policy.agents) if policy.agent_actions else [],
            "action_encoding": asdict(policy.actions.encoding),
            "common_scale": policy.has_common_scale,
            "frame_stack": policy.frames.count if policy.frames else 1,
            "agent_ids": list(policy.agent_ids),
            "encoding": asdict(policy.observations.encoding),
            **{key: getattr(policy, key) for key in _OF_POLICY},
        }
        for name, policy in layout.all_policies.items()
    }
    stored = {"globs": not layout.mapping.is_literal, "fixed_team": layout.is_fixed_team}
    return stored | {key: getattr(layout, key) for key in _OF_LAYOUT} | {"policies": policies}


def layout_from_json(described: dict[str, Any]) -> EnvLayout:
    patterns = {name: policy["agents"] for name, policy in described["policies"].items()}
    mapping = PolicyMapping(patterns, is_literal=not described["globs"])
    layout = EnvLayout(mapping, {}, **{key: described[key] for key in _OF_LAYOUT})
    read = SpaceReader(2 * MAX_NUMBERS).read
    for name, policy in described["policies"].items():
        observed = read(policy["observation_space"], name, max(1, policy["frame_stack"]))
        codec = ObservationCodec(observed, Encoding(**policy["encoding"]))
        encoding = ActionEncoding(**policy["action_encoding"])
        actions = ActionCodec(read(policy["action_space"], name), encoding=encoding)
        (layout.policies if policy["has_network"] else layout.fixed)[name] = PolicySpaces(
            codec,
            actions,
            agents=tuple(policy["known_agents"]),
            agent_ids=tuple(policy["agent_ids"]),
            has_common_scale=policy["common_scale"],
            agent_actions={
                agent: actions.for_bounds(read(space, agent))
                for agent, space in policy["agent_action_spaces"].items()
            },
            **{key: policy[key] for key in _OF_POLICY},
        ).observing(codec, policy["frame_stack"], layout.mask_key)
    return layout


def keep_trained_scales(
    layout: EnvLayout, name: str, stored: dict[str, Any], *, of_actions: bool = False
) -> list[str]:
    """Scale a policy's inputs and actions as it was trained to, though its bounds have changed.

    A deployed policy knows no other bounds. Returns a warning if its actions are now cut off.
    """
    policy = replace(layout.policies[name], reward_unit=stored["reward_unit"])
    if (scale := stored["action_encoding"]["scale"]) != policy.actions.encoding.scale:
        policy = policy.with_actions_encoded(scale=scale)
    observed = space_from_json(stored["observation_space"], name)
    acted = space_from_json(stored["action_space"], name)
    now = policy.env_observations
    encoding = Encoding(**stored["encoding"])
    is_changed = stored["observation_space"] != space_to_json(now.space)
    is_changed |= encoding.keeps_flags != now.encoding.keeps_flags
    if is_changed and enclosing(observed, now.space) is not None:
        frames = policy.frames.count if policy.frames else 1
        policy = policy.observing(ObservationCodec(observed, encoding), frames, layout.mask_key)
    layout.policies[name] = policy
    # Where agents have unlike bounds, each was trained to act in proportion to its own.
    is_own_scale = stored["agent_action_spaces"] or policy.agent_actions
    allowed = policy.actions.space
    if not of_actions or is_own_scale or stored["action_space"] == space_to_json(allowed):
        return []
    if not policy.actions.fits(ActionCodec(acted)):
        return []
    given = policy.given_spaces | {"action"}
    layout.change(name, actions=policy.actions.for_bounds(acted, allowed), given_spaces=given)
    if enclosing(acted, allowed) == allowed:
        return []
    return [
        f"Policy {name} was trained to act in {acted}, and its actions are cut off at {allowed}."
    ]


def check_compatible(stored: dict[str, Any], name: str, policy: PolicySpaces) -> list[str]:
    """Raise if a policy's input or output sizes have changed since it was trained.

    Returns a warning for each space that has changed in some other way.
    """
    notes = []
    for kind, now in (
        ("observation", policy.env_observations.space),
        ("action", policy.actions.space),
    ):
        trained_on = space_from_json(stored[f"{kind}_space"], name)
        text = f"Policy {name} was trained on the {kind} space {trained_on}, and now has {now}."
        if _sizes(kind, trained_on) != _sizes(kind, now):
            raise ConfigError(f"{text} Its weights would not fit. Check env.source and env.args.")
        if space_to_json(trained_on) != space_to_json(now):
            notes.append(f"{text} The sizes agree, but the numbers may mean something else.")
    if (ids := tuple(stored["agent_ids"])) != policy.agent_ids:
        was, given = (f"{', '.join(each):.200}" or "none" for each in (ids, policy.agent_ids))
        raise ConfigError(
            f"Policy {name} was trained with the agent ids {was}, and would now get {given}. Check "
            "env.agent_id and env.args."
        )
    if stored["critic_inputs"] != policy.critic_inputs:
        raise ConfigError(
            f"The central critic of policy {name} was trained on {stored['critic_inputs']} "
            f"numbers, and would now get {policy.critic_inputs}. Check env.args. With "
            "env.global_state: mean from the start, the number of agents may change."
        )
    return notes


def _sizes(kind: str, space: Space) -> object:
    if kind == "observation":
        return ObservationCodec(space).size
    return (codec := ActionCodec(space)).discrete_sizes, codec.continuous_size
