"""The setting that each of RLlib's keys becomes, from Ray 1.x on, or why it is dropped."""

import re

from harness.config import Model
from harness.config.policy import NOT_IN_RLLIB
from harness.config.renames import COPIED

_TRAINING = (
    "lr gamma lambda_ train_batch_size minibatch_size num_epochs shuffle_batch_per_epoch "
    "clip_param vf_clip_param vf_loss_coeff entropy_coeff grad_clip use_kl_loss kl_coeff kl_target "
    "vtrace_clip_rho_threshold vtrace_clip_pg_rho_threshold tau"
)
_SAME_NAME = (
    *(f"training.{name}" for name in _TRAINING.split()),
    "model.vf_share_layers",
    "rllib.env_runners.batch_mode",
    "rllib.env_runners.rollout_fragment_length",
    "rllib.environment.clip_rewards",
    "rllib.reporting.metrics_num_episodes_for_smoothing",
    "rllib.debugging.log_level",
)
"""Settings that have the same name in RLlib's `config`."""

_OUTER = ("checkpoint.", "recovery.")
CONFIG = {path.rpartition(".")[2]: path for path in _SAME_NAME}
CONFIG |= {key: path for key, path in COPIED.items() if not path.startswith((*_OUTER, "stop."))}
MODEL = {name: f"model.{name}" for name in Model.model_fields.keys() - NOT_IN_RLLIB}
MODEL |= {"custom_options": "model.custom_model_config", "fcnet_use_layernorm": "model.layer_norm"}
EXPERIMENT = {key: path for key, path in COPIED.items() if path.startswith(_OUTER)}

OVERRULING = {"lr_schedule", "entropy_coeff_schedule", "vf_share_layers"}
OVERRULING |= {"train_batch_size_per_learner", "_train_batch_size_per_learner"}
OVERRULING |= {"mini_batch_size_per_learner"}
"""Keys that take precedence over another key for the same setting."""

_DROPPED = """
policies_to_train
    Write trainable: false in the block of each policy that is not to learn
num_gpus num_gpus_per_learner num_gpus_per_learner_worker
    A GPU is used if there is one. To insist, write resources: {gpu: required}; to share a GPU,
    resources.gpus_per_trial
num_workers num_rollout_workers num_env_runners
    Runners are planned for the machine. To fix their number, write resources.env_runners
num_cpus_per_worker num_cpus_per_env_runner num_cpus_for_driver num_gpus_per_worker
num_cpus_for_local_worker num_cpus_for_main_process num_cpus_per_learner num_learners
num_gpus_per_env_runner num_learner_workers custom_resources_per_worker memory
custom_resources_per_env_runner placement_strategy resources_per_trial object_store_memory
memory_per_worker evaluation_num_workers evaluation_num_env_runners remote_worker_envs
create_env_on_driver tf_session_args local_tf_session_args
    CPUs, memory and placement are planned for the machine; see `resources`
checkpoint_at_end
    A checkpoint is always taken at the end
checkpoint_score_attr checkpoint_score_attribute checkpoint_score_order
    The best checkpoint by return is always kept
local_dir storage_path upload_dir
    Give the place at each start: harness train --out DIR
restore
    RLlib's checkpoints cannot be read. For a run of ours, write init_from
preprocessor_pref _disable_preprocessor_api custom_preprocessor grayscale zero_mean dim framestack
    Observations are encoded from their space. To change them first, write env.wrappers or
    env.frame_stack
normalize_actions clip_actions
    Actions are always scaled and clipped to their space
collect_metrics_timeout sample_timeout_s metrics_episode_collection_timeout_s
    An iteration is one batch, and waits for it. To set a limit, write
    rllib.env_runners.sample_timeout_s
timesteps_per_iteration min_iter_time_s min_time_s_per_iteration min_sample_timesteps_per_iteration
min_train_timesteps_per_iteration min_time_s_per_reporting count_steps_by
    An iteration is one batch of training.train_batch_size steps
horizon soft_horizon no_done_at_end
    The environment ends its own episodes. Have it return `truncated` at a time limit, which is
    bootstrapped
evaluation_duration_unit evaluation_parallel_to_training custom_eval_function
    Evaluation always plays whole episodes, between two iterations
env_task_fn
    Write its steps as the stages of `curriculum`
custom_action_dist
    The distribution follows from the action space. On PyTorch, a module may set its own
explore exploration_config
    Training always samples from the policy. Set training.entropy_coeff for more exploration
eager_tracing eager_max_retraces eager
    Models are always traced. For a debugger, write rllib: {framework: {eager_tracing: false}}
callbacks callbacks_class
    Name your class: rllib: {callbacks: {callbacks_class: FILE.py:CLASS}}
custom_model
    A registered name says nothing of where the code is. Replace FILE.py:CLASS in model.custom
policy_mapping_fn
    A function cannot be read. Give each policy its agents' ids as a glob, in policies.NAME.agents
observation_space action_space
    Spaces are read from the environment. If it has none, write env.observation_space and
    env.action_space
ignore_worker_failures recreate_failed_workers ignore_env_runner_failures restart_failed_env_runners
    Runners are replaced within the limit of recovery.restarts
use_gae use_critic vtrace
    There is always a critic, with GAE for PPO and V-trace for APPO
replay_proportion replay_buffer_num_slots learner_queue_size learner_queue_timeout
broadcast_interval max_sample_requests_in_flight_per_worker minibatch_buffer_size
circular_buffer_num_batches circular_buffer_iterations_per_batch
    APPO learns from each batch once, and has no queue or replay
target_network_update_freq target_update_frequency
    Its unit differs. Write training.target_network_update_freq, in iterations
opt_type decay momentum epsilon optimizer
    The optimiser is always Adam
use_attention
    There is no attention over time. Write model.rnn, or for a list of neighbours model.encoder:
    attention
post_fcnet_hiddens post_fcnet_activation head_fcnet_hiddens head_fcnet_activation
    All dense layers are in model.fcnet_hiddens, with one activation
no_final_linear
    A linear layer always gives the outputs
grad_clip_by
    training.grad_clip limits the global norm
rl_module_spec _rl_module_spec
    Name your module's class in model.custom, with model.custom_inputs: raw
env_to_module_connector _env_to_module_connector module_to_env_connector _module_to_env_connector
learner_connector _learner_connector
    Name the function that builds it under rllib.env_runners or rllib.training. Observations are
    flattened already, and env.normalize standardises them
max_failures
    There is always a limit: write recovery.restarts
checkpoint_freq checkpoint_frequency
    Checkpoints are always taken during training too: see checkpoint.every
evaluation_duration
    Evaluation counts episodes: write evaluation.episodes
input input_ output
    For a policy server, write env: {source: external} with the spaces. Offline data is not
    supported
render_env record_env monitor
    Use harness evaluate --video
scheduler search_alg
    Write search: {scheduler: asha} or pbt, and search: {searcher: optuna}
"""
REASONS = {
    name: " ".join(reason.split())
    for names, reason in re.findall(r"((?:\S.*\n)+)((?: .*\n)+)", _DROPPED)
    for name in names.split()
}
"""Why each key is dropped: the indented text below it in the table."""
UNKNOWN = "It has no counterpart here, so what it did is not done"
NO_RULE = "No rule of `stop` has that metric"
OWN_POLICY = "A Policy class cannot be used. For a script, write policies.NAME.fixed"

_RUNNERS = r"(?:(?:env_runners|env_runner_results|sampler_results)/)?"
_RETURN = rf"{_RUNNERS}episode_(?:return|reward)_mean"
_STOPS = {
    _RETURN: "stop.return",
    rf"{_RUNNERS}num_env_steps_sampled_lifetime": "stop.env_steps",
    r"(?:info|counters)/num_(?:env_)?steps_sampled": "stop.env_steps",
} | {key: path for key, path in COPIED.items() if path.startswith("stop.")}
_METRICS = {
    _RETURN: "return_mean",
    rf"{_RUNNERS}episode_len_mean": "episode_len_mean",
    rf"{_RUNNERS}(?:policy_reward|module_episode_returns)_mean/(?P<policy>[^/]+)": "return_mean",
}


def stop_for(path: str) -> str | None:
    """Our rule for one of Tune's `stop`, by the whole path of its metric in RLlib's results."""
    return next((ours for theirs, ours in _STOPS.items() if re.fullmatch(theirs, path)), None)


def metric_for(path: str, policies: dict[str, str]) -> str | None:
    """What `score` calls the metric. `policies` has our name for each of RLlib's."""
    within = path.removeprefix("evaluation/")
    for theirs, ours in _METRICS.items():
        if match := re.fullmatch(theirs, within):
            policy = match.groupdict().get("policy")
            if policy and policy not in policies:
                return None
            of_policy = f"policies/{policies[policy]}/" if policy else ""
            return f"{path.removesuffix(within)}{of_policy}{ours}"
    return None
