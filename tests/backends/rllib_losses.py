"""RLlib's own losses and distributions, run on a learner's network: the oracle for ours.

Each function takes columns of shape [trajectory, time], padded, and returns the five statistics
and the gradient of each trainable weight. RLlib's losses are methods, so each gets as `self` just
the attributes that it reads.
"""

from functools import partial
from types import SimpleNamespace

import numpy as np
from gymnasium.spaces import Box, Discrete, Tuple

MASKED = -1e9


def on_torch(learner, codec, columns, mask, states, algorithm, training, coefficients):
    import torch
    import tree
    from ray.rllib.algorithms.appo.torch.appo_torch_learner import APPOTorchLearner
    from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
    from ray.rllib.core.distribution.torch import torch_distribution as theirs
    from ray.rllib.core.rl_module.apis import TargetNetworkAPI, ValueFunctionAPI
    from ray.rllib.utils.schedules.scheduler import Scheduler

    network, count = learner.network.module, len(codec.discrete_sizes)
    batch = {key: torch.from_numpy(values) for key, values in columns.items()}
    batch |= {"loss_mask": torch.from_numpy(mask), "seq_lens": torch.from_numpy(mask.sum(axis=1))}
    if states:
        state = list(map(torch.from_numpy, states))
        batch["state_in"] = tree.unflatten_as(network.get_initial_state(), state)
    parts = [theirs.TorchCategorical] * count + [theirs.TorchDiagGaussian] * bool(
        codec.continuous_size
    )
    sizes = codec.discrete_sizes + [2 * codec.continuous_size] * bool(codec.continuous_size)
    distribution = theirs.TorchMultiDistribution.get_partial_dist_cls(
        child_distribution_cls_struct=parts, input_lens=sizes, space=None
    )
    actions = batch["actions"]
    batch["actions"] = [actions[..., index].long() for index in range(count)]
    batch["actions"] += [actions[..., count:]] * bool(codec.continuous_size)

    def logits_of(module):
        logits = module.forward_train(batch)["action_dist_inputs"].reshape(*mask.shape, -1)
        return logits.where(batch["action_mask"], MASKED) if "action_mask" in batch else logits

    class Module(TargetNetworkAPI, ValueFunctionAPI):
        make_target_networks = get_target_network_pairs = None
        get_train_action_dist_cls = get_exploration_action_dist_cls = lambda _: distribution

        def unwrapped(self):
            return self

        def compute_values(self, batch, embeddings=None):
            return network.compute_values(batch).reshape(mask.shape)

        def forward_target(self, batch):
            return {"target_network_action_dist_inputs": logits_of(learner.network.target)}

    logged = {}
    rllib_learner = SimpleNamespace(
        module={"p": Module()},
        metrics=SimpleNamespace(log_dict=lambda values, **_: logged.update(values)),
        entropy_coeff_schedulers_per_module={"p": Scheduler(coefficients.entropy)},
        curr_kl_coeffs_per_module={"p": coefficients.kl},
    )
    config = SimpleNamespace(**dict(training), use_critic=True, get_rollout_fragment_length=int)
    loss = (APPOTorchLearner if algorithm == "APPO" else PPOTorchLearner).compute_loss_for_module(
        rllib_learner,
        module_id="p",
        config=config,
        batch=batch,
        fwd_out={"action_dist_inputs": logits_of(network)},
    )
    stats = [loss, *(logged[key] for key in ("policy_loss", "vf_loss", "entropy", "mean_kl_loss"))]
    gradients = torch.autograd.grad(loss, list(network.parameters()))
    return [float(torch.as_tensor(s).detach()) for s in stats], [g.numpy() for g in gradients]


def on_tensorflow(learner, codec, columns, mask, states, algorithm, training, coefficients):
    import tensorflow as tf
    from ray.rllib.algorithms.appo.appo_tf_policy import APPOTF2Policy
    from ray.rllib.algorithms.ppo.ppo_tf_policy import PPOTF2Policy
    from ray.rllib.models.tf import tf_action_dist as theirs

    batch = {k: tf.constant(v.reshape(mask.size, *v.shape[2:])) for k, v in columns.items()}
    batch["seq_lens"] = tf.constant(mask.sum(axis=1), tf.int32)
    batch["values_bootstrapped"] = tf.zeros(mask.size)
    batch["actions"] = tf.cast(batch["actions"], tf.float32)
    # A Tuple, as for a MultiDiscrete RLlib's APPO averages the entropy and KL where it should add.
    spaces = [Discrete(size) for size in codec.discrete_sizes]
    parts, sizes = [theirs.Categorical] * len(spaces), list(codec.discrete_sizes)
    if codec.continuous_size:
        spaces.append(Box(-1, 1, (codec.continuous_size,)))
        parts, sizes = [*parts, theirs.DiagGaussian], [*sizes, 2 * codec.continuous_size]
    distribution = partial(
        theirs.MultiActionDistribution,
        child_distributions=parts,
        input_lens=np.array(sizes),
        action_space=Tuple(spaces),
    )

    class Model:
        def __init__(self, network):
            self.network, self.value_function = network, network and network.value_function

        def __call__(self, batch):
            logits, _ = self.network(batch, list(map(tf.constant, states)))
            if "action_mask" in batch:
                logits = tf.where(batch["action_mask"], logits, MASKED)
            return logits, ["any state makes RLlib mask the padding"]

    model = Model(learner.network.models["weights"])
    policy = SimpleNamespace(
        config=dict(training)
        | {"use_critic": True, "vtrace": True, "_separate_vf_optimizer": False},
        action_space=Tuple(spaces),
        model=model,
        target_model=Model(learner.network.models.get("target")),
        is_recurrent=lambda: True,
        entropy_coeff=coefficients.entropy,
        kl_coeff=coefficients.kl,
        loss_initialized=lambda: False,
    )
    with tf.GradientTape() as tape:
        rllib_policy = APPOTF2Policy if algorithm == "APPO" else PPOTF2Policy
        loss = rllib_policy.loss(policy, model, distribution, batch)
    stats = (
        policy._mean_policy_loss,
        policy._mean_vf_loss,
        policy._mean_entropy,
        policy._mean_kl_loss,
    )
    gradients = tape.gradient(loss, model.network.trainable_variables())
    return [float(each) for each in (loss, *stats)], [each.numpy() for each in gradients]
