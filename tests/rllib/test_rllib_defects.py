"""The faults of stock RLlib that we work around. When one of these fails, its workaround can go.

Each docstring says where the workaround is. None of this starts Ray.
"""

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from harness import usercode
from tests.support import case


@pytest.fixture
def tf(framework):
    if framework != "tensorflow":
        pytest.skip("a fault of the Policy stack")
    from harness.backends.tensorflow import tf

    return tf


@pytest.fixture
def torch(framework):
    if framework != "torch":
        pytest.skip("a fault of the RLModule stack")
    import torch

    return torch


def episode_of(*agents):
    from ray.rllib.env.multi_agent_episode import MultiAgentEpisode

    episode = MultiAgentEpisode(agent_to_module_mapping_fn=lambda *_: "policy")
    episode.add_env_reset(observations=dict.fromkeys(agents, 0))
    return episode


def step(episode, acted, seen, **endings):
    ones = dict.fromkeys(acted, 1)
    episode.add_env_step(dict.fromkeys(seen, 0), ones, ones, **endings)


def test_an_id_may_not_return(torch):
    """RLlibEnv gives each appearance of an agent an alias."""
    episode = episode_of("a", "b")
    step(episode, "ab", "ab", terminateds={"a": True})
    with pytest.raises(Exception, match="already had its"):
        step(episode, "b", "ab")


def test_an_episode_ends_when_its_agents_are_replaced(torch):
    """RLlibEnv starts a new RLlib episode with the newcomers."""
    episode = episode_of("a")
    step(episode, "a", "ab", terminateds={"a": True, "__all__": False})
    assert episode.is_done


def test_one_agents_exit_turns_the_time_limit_into_a_termination(torch):
    """The PyTorch runner's sampler repairs the flags."""
    episode = episode_of("a", "b")
    step(episode, "ab", "ab", terminateds={"a": True})
    step(episode, "b", "b", truncateds={"b": True, "__all__": True})
    assert episode.agent_episodes["b"].is_terminated


def test_the_default_module_ignores_the_previous_action(torch):
    """The MultiAgentVectorEnv appends it to the observation."""
    from ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module import DefaultPPOTorchRLModule

    def size(flag):
        module = DefaultPPOTorchRLModule(
            observation_space=Box(0, 1, (3,)),
            action_space=Discrete(2),
            model_config={"use_lstm": True, "lstm_use_prev_action": flag},
        )
        return sum(parameter.numel() for parameter in module.parameters())

    assert size(True) == size(False)


def test_a_minibatch_may_not_have_more_rows_than_the_batch_has_steps():
    """TrialConfig.validate leaves this check out."""
    from ray.rllib.algorithms.ppo import PPOConfig

    with pytest.raises(ValueError, match="must be <="):
        PPOConfig().training(train_batch_size=800, minibatch_size=4096).validate()


def stock_policy(**settings):
    from ray.rllib.algorithms.ppo import PPOConfig, ppo_tf_policy

    config = PPOConfig().framework("tf2").training(**settings)
    config.api_stack(enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False)
    return ppo_tf_policy.PPOTF2Policy(Box(0, 1, (3,)), Discrete(2), config.to_dict())


def batch_of_ones():
    from ray.rllib.policy.sample_batch import SampleBatch

    columns = dict.fromkeys(["action_logp", "advantages", "value_targets"], np.ones(4, np.float32))
    columns |= {"obs": np.ones((4, 3), np.float32), "actions": np.ones(4, np.int32)}
    return SampleBatch(columns | {"action_dist_inputs": np.ones((4, 2), np.float32)})


def test_batch_norm_never_moves(tf):
    """tensorflow.custom_model.update_statistics."""
    model = usercode.load(case("old_style_model.py:Normalised"), "model.custom")
    policy = stock_policy(model={"custom_model": model})
    policy.learn_on_batch(batch_of_ones())
    (mean,) = (each for each in policy.model.variables() if "moving_mean" in each.name)
    assert not mean.numpy().any()


def test_a_departed_agents_rows_are_handed_over_again(tf):
    """SamplingPolicy.postprocess_trajectory."""
    from ray.rllib.evaluation.collectors.agent_collector import AgentCollector
    from ray.rllib.policy.view_requirement import ViewRequirement

    views = {key: ViewRequirement() for key in ("obs", "terminateds", "truncateds")}
    collector = AgentCollector(views)
    collector.add_init_obs(episode_id=0, agent_index=0, env_id=0, init_obs=np.zeros(1))
    collector.add_action_reward_next_obs(
        {"new_obs": np.ones(1), "terminateds": True, "truncateds": False}
    )
    assert len(collector.build_for_training(views)) == 1
    assert collector.agent_steps == 1
