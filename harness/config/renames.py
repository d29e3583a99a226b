"""RLlib's and Tune's names for our settings, for hints in errors and for `harness import`."""

from typing import Literal, NamedTuple

Block = Literal["config", "experiment", "stop"]
"""The parts of an `rllib train` file: its `config`, its top level and its `stop`."""


class Rename(NamedTuple):
    setting: str
    """The dotted path of our setting."""
    names: str
    """The other names for it, separated by spaces."""
    block: Block | None = None
    """Where `harness import` copies the value from. None: the value cannot simply be copied."""
    is_hinted: bool = True
    """Whether the error for an unknown setting knows these names."""


RENAMES = (
    Rename("algorithm", "run algo"),
    Rename("env.args", "env_config"),
    Rename("env.normalize", "observation_filter"),
    Rename("env.frame_stack", "framestack"),
    Rename("curriculum", "env_task_fn"),
    Rename("evaluation.args", "evaluation_config"),
    Rename("policies", "multiagent multi_agent policy_mapping_fn policies_to_train"),
    Rename("model", "rl_module model_config"),
    Rename("model.custom", "custom_model"),
    Rename("model.rnn", "use_lstm"),
    Rename("training.lr", "lr_schedule", "config"),
    Rename("training.lr", "learning_rate"),
    Rename("training.lambda_", "lambda", "config"),
    Rename("training.lambda_", "gae_lambda"),
    Rename("training.entropy_coeff", "entropy_coeff_schedule", "config"),
    Rename("training.num_epochs", "num_sgd_iter", "config"),
    Rename("training.minibatch_size", "sgd_minibatch_size", "config"),
    Rename("training.minibatch_size", "mini_batch_size_per_learner", "config", is_hinted=False),
    Rename("training.train_batch_size", "train_batch_size_per_learner", "config"),
    Rename("training.train_batch_size", "_train_batch_size_per_learner", "config", is_hinted=False),
    Rename("training.train_batch_size", "timesteps_per_iteration"),
    Rename("training.shuffle_batch_per_epoch", "shuffle_sequences", "config"),
    Rename(
        "resources",
        "learners num_learners num_cpus_per_worker num_cpus_per_env_runner num_cpus_for_driver "
        "num_cpus_for_main_process num_cpus_per_learner placement_strategy "
        "custom_resources_per_worker custom_resources_per_env_runner evaluation_num_workers "
        "evaluation_num_env_runners",
    ),
    Rename(
        "resources.gpus_per_trial",
        "num_gpus num_gpus_per_learner num_gpus_per_env_runner num_gpus_per_worker",
    ),
    Rename("resources.env_runners", "num_workers num_env_runners num_rollout_workers"),
    Rename("resources.envs_per_runner", "num_envs_per_worker num_envs_per_env_runner", "config"),
    Rename("recovery.restarts", "max_failures", "experiment"),
    Rename("recovery.restarts", "fault_tolerance max_num_env_runner_restarts"),
    Rename("init_from", "restore"),
    Rename("seeds", "seed"),
    Rename("search.samples", "num_samples"),
    Rename("stop.iterations", "training_iteration", "stop"),
    Rename("stop.env_steps", "timesteps_total", "stop"),
    Rename("stop.env_steps", "num_env_steps_sampled", "stop", is_hinted=False),
    Rename("stop.return", "episode_reward_mean episode_return_mean"),
    Rename("stop.time", "time_total_s", "stop", is_hinted=False),
    Rename("checkpoint.every", "checkpoint_freq checkpoint_frequency", "experiment"),
    Rename("checkpoint.keep", "keep_checkpoints_num num_to_keep", "experiment", is_hinted=False),
    Rename("evaluation.every", "evaluation_interval", "config"),
    Rename("evaluation.episodes", "evaluation_duration evaluation_num_episodes", "config"),
    Rename(
        "rllib.env_runners.rollout_fragment_length", "sample_batch_size", "config", is_hinted=False
    ),
    Rename(
        "rllib.reporting.metrics_num_episodes_for_smoothing",
        "metrics_smoothing_episodes",
        "config",
        is_hinted=False,
    ),
)

HINTS = {name: row.setting for row in RENAMES if row.is_hinted for name in row.names.split()}
"""The setting to suggest for each name."""


def imported_from(block: Block) -> dict[str, str]:
    """The setting that each renamed key of this block is copied to."""
    rows = (row for row in RENAMES if row.block == block)
    return {name: row.setting for row in rows for name in row.names.split()}
