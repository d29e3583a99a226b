"""RLlib's and Tune's names for our settings, for hints in errors and for `harness import`."""

_SAME_VALUE = {
    "training.lr": "lr_schedule",
    "training.lambda_": "lambda",
    "training.entropy_coeff": "entropy_coeff_schedule",
    "training.num_epochs": "num_sgd_iter",
    "training.minibatch_size": "sgd_minibatch_size mini_batch_size_per_learner",
    "training.train_batch_size": "train_batch_size_per_learner _train_batch_size_per_learner",
    "training.shuffle_batch_per_epoch": "shuffle_sequences",
    "resources.envs_per_runner": "num_envs_per_worker num_envs_per_env_runner",
    "recovery.restarts": "max_failures",
    "stop.iterations": "training_iteration",
    "stop.env_steps": "timesteps_total num_env_steps_sampled",
    "stop.time": "time_total_s",
    "checkpoint.every": "checkpoint_freq checkpoint_frequency",
    "checkpoint.keep": "keep_checkpoints_num num_to_keep",
    "evaluation.every": "evaluation_interval",
    "evaluation.episodes": "evaluation_duration evaluation_num_episodes",
    "rllib.env_runners.rollout_fragment_length": "sample_batch_size",
    "rllib.reporting.metrics_num_episodes_for_smoothing": "metrics_smoothing_episodes",
}
_SAME_PURPOSE = {
    "algorithm": "run algo",
    "env.args": "env_config",
    "env.normalize": "observation_filter",
    "env.frame_stack": "framestack",
    "curriculum": "env_task_fn",
    "evaluation.args": "evaluation_config",
    "policies": "multiagent multi_agent policy_mapping_fn policies_to_train",
    "model": "rl_module model_config",
    "model.custom": "custom_model",
    "model.rnn": "use_lstm",
    "training.lr": "learning_rate",
    "training.lambda_": "gae_lambda",
    "training.train_batch_size": "timesteps_per_iteration",
    "resources": "learners num_learners num_cpus_per_worker num_cpus_per_env_runner "
    "num_cpus_for_driver num_cpus_for_main_process num_cpus_per_learner placement_strategy "
    "custom_resources_per_worker custom_resources_per_env_runner evaluation_num_workers "
    "evaluation_num_env_runners",
    "resources.gpus_per_trial": "num_gpus num_gpus_per_learner num_gpus_per_env_runner "
    "num_gpus_per_worker",
    "resources.env_runners": "num_workers num_env_runners num_rollout_workers",
    "recovery.restarts": "fault_tolerance max_num_env_runner_restarts",
    "init_from": "restore",
    "seeds": "seed",
    "search.samples": "num_samples",
    "stop.return": "episode_reward_mean episode_return_mean",
}

COPIED = {name: setting for setting, names in _SAME_VALUE.items() for name in names.split()}
"""The setting to which `harness import` copies each key's value."""
HINTS = COPIED | {name: ours for ours, names in _SAME_PURPOSE.items() for name in names.split()}
"""The setting to suggest for each name."""
