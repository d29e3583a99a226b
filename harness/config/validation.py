"""Checks across settings: those that cannot be combined, and those that would have no effect."""

import re
from collections.abc import Iterator

from harness.config.document import leaves
from harness.config.messages import Problem
from harness.config.metrics import curriculum_metric_problem, score_problem
from harness.config.policy import ANCHOR_ITERATIONS, Model
from harness.config.self_play import RANDOM
from harness.config.settings import Experiment, PolicySettings

_OF_VTRACE = ["vtrace_clip_rho_threshold", "vtrace_clip_pg_rho_threshold"]
ONLY_FOR = dict.fromkeys(["vf_clip_param", "target_kl"], "PPO")
ONLY_FOR |= dict.fromkeys([*_OF_VTRACE, "target_network_update_freq", "tau"], "APPO")
POLICY_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]*")
_ADDRESS = re.compile(r"auto|([\w.-]+|\[[\da-fA-F:]+\]):\d{1,5}")
_NO_NETWORK = "the policy is fixed, and has no network"

Found = Iterator[tuple[str, str]]
"""Settings by their dotted paths, each with what is wrong with it."""


def conflicts(experiment: Experiment) -> Iterator[Problem]:
    """Settings that cannot be honoured."""
    checks = _run, _policies, _env, _external, _curriculum, _self_play, _baselines, _connectors
    return (Problem(*found) for check in checks for found in check(experiment))


def _run(experiment: Experiment) -> Found:
    resources = experiment.resources
    if not _ADDRESS.fullmatch(resources.address or "auto"):
        text = "must be the head's host:port, or auto. Ray Client (ray://) is not supported."
        yield "resources.address", text
    if resources.gpu == "none" and resources.gpus_per_trial != "auto":
        yield "resources.gpus_per_trial", "asks for a GPU, but resources.gpu is none."
    if resources.env_runners == 0 and resources.sample_ahead not in ("auto", 0):
        yield "resources.sample_ahead", "needs a runner, but resources.env_runners is 0."
    if resources.gpu == "none" and resources.act_on == "gpu":
        yield "resources.act_on", "asks for a GPU, but resources.gpu is none."
    if experiment.score and (problem := score_problem(experiment, experiment.score.metric)):
        yield "score", problem
    if len(set(experiment.seeds)) < len(experiment.seeds):
        yield "seeds", "holds a seed twice."


def _policies(experiment: Experiment) -> Found:
    if experiment.blocks and not any(block.learns for block in experiment.blocks.values()):
        yield "policies", "has no trainable policy, so nothing would learn."
    for name, block in experiment.blocks.items():
        at = f"policies.{name}"
        if not POLICY_NAME.fullmatch(name):
            yield at, "needs a name of letters, digits, _ and -."
        if "train_batch_size" in block.training.model_fields_set:
            why = "counts steps of the environment, which all policies share"
            yield f"{at}.training.train_batch_size", f"{why}. Set it under `training`."
        if block.fixed and block.fixed != "random" and ":" not in block.fixed:
            fix = "For a policy of another run, write init_from: RUN and trainable: false."
            yield f"{at}.fixed", f"must be random or file.py:function. {fix}"
        if block.fixed and block.trainable and "trainable" in block.model_fields_set:
            yield f"{at}.trainable", "cannot be true for a fixed policy."
    for name in with_networks(experiment):
        for path, text in _network(experiment, experiment.settings_of(name)):
            section, key = path.split(".")
            is_own = name and key in getattr(experiment.blocks[name], section).model_fields_set
            yield f"policies.{name}.{path}" if is_own else path, text


def _connectors(experiment: Experiment) -> Found:
    for path in experiment.rllib.connectors():
        if experiment.framework != "torch":
            yield path, "is read only with framework: torch."
        if experiment.evaluation.every:
            yield path, "would be left out of evaluation. Remove evaluation.every."
        if "env_runners" in path and (experiment.baselines or _sets_final_episodes(experiment)):
            fix = "Remove baselines and evaluation.final_episodes."
            yield path, f"would be left out of the final evaluation. {fix}"


def _sets_final_episodes(experiment: Experiment) -> bool:
    return experiment.evaluation.final_episodes not in ("auto", 0)


def with_networks(experiment: Experiment) -> list[str]:
    """The names of the policies that are not fixed, or one empty name if none is named."""
    return [name for name, block in experiment.blocks.items() if not block.fixed] or [""]


def _network(experiment: Experiment, policy: PolicySettings) -> Found:
    model, is_torch = policy.model, experiment.framework == "torch"
    if model.custom and not is_torch and policy.training.precision != "float32":
        fix = "Give its layers dtype='mixed_bfloat16'."
        yield "training.precision", f"would not reach a custom Keras model. {fix}"
    if model.custom and model.rnn and is_torch:
        yield "model.rnn", "cannot wrap a custom RLModule. Give it its own get_initial_state()."
    elif model.custom and model.rnn == "gru":
        yield "model.rnn", "is gru, but RLlib wraps a custom model only in an LSTM. Write lstm."
    for key, value in (("critic", "central"), ("encoder", "attention")):
        if getattr(model, key) == value and model.custom:
            yield f"model.{key}", f"is {value}, which only the built-in network has, not yours."
    if model.critic == "central" and model.vf_share_layers:
        yield "model.critic", "is central, so it cannot share its layers. Remove vf_share_layers."
    if model.encoder == "attention" and experiment.rllib.env_runners.env_to_module_connector:
        yield "model.encoder", "is attention, which cannot find the lists in a connector's output."
    if model.is_raw:
        # RLlib's LSTM wrapper takes what is appended, so that the model inside need not.
        appends = not model.rnn
        changing = {
            "env.normalize": experiment.env.normalize,
            "env.agent_id": appends and experiment.env.agent_id,
            "model.lstm_use_prev_action": appends and model.lstm_use_prev_action,
            "model.lstm_use_prev_reward": appends and model.lstm_use_prev_reward,
            "env_to_module_connector": experiment.rllib.env_runners.env_to_module_connector,
        }
        for other in filter(changing.get, changing):
            yield "model.custom_inputs", f"is raw, but {other} changes the input. Remove one."


def _env(experiment: Experiment) -> Found:
    env, copies = experiment.env, experiment.resources.envs_per_runner
    if env.one_per_process and copies not in ("auto", 1):
        text = f"is {copies}, but env.one_per_process allows one. Raise resources.env_runners."
        yield "resources.envs_per_runner", text
    if env.batched is True:
        why = "does not go with a batched environment"
        if copies not in ("auto", 1):
            fix = "Set its number of worlds in env.args."
            yield "resources.envs_per_runner", f"{why}: a runner has one object. {fix}"
        if env.randomize:
            yield "env.randomize", f"{why}: one object cannot give each world its own arguments."
        if experiment.self_play:
            yield "self_play", f"{why}: its worlds cannot each have an opponent."
        if experiment.rllib.env_runners.batch_mode == "complete_episodes":
            yield "rllib.env_runners.batch_mode", f"{why}: its episodes need not end together."
    for name, distribution in env.randomize.items():
        if distribution.grid:
            yield f"env.randomize.{name}", "is a grid, which is not drawn. Write choice."
        if f"env.args.{name}" in experiment.search.space:
            yield f"env.randomize.{name}", "would replace the value in search.space."


def _curriculum(experiment: Experiment) -> Found:
    if not (curriculum := experiment.curriculum):
        return
    if text := curriculum_metric_problem(experiment, curriculum.metric):
        yield "curriculum.metric", text
    for number, stage in enumerate(curriculum.stages):
        at, is_last = f"curriculum.stages.{number}", number == len(curriculum.stages) - 1
        if stage.until is None and not is_last:
            yield at, "needs `until`, or the stages after it would never begin."
        if stage.until is not None and is_last:
            yield f"{at}.until", "would be ignored: no stage follows. To end there, set stop.score."
        for name in experiment.env.randomize.keys() & dict(leaves(stage.args)):
            yield f"{at}.args.{name}", "would be ignored: env.randomize draws it."
    staged = [dict(leaves(stage.args, ("env", "args"))) for stage in curriculum.stages]
    for path in set(experiment.search.space).intersection(*staged):
        yield f"search.space.{path}", "would be ignored: every stage replaces it."


def _baselines(experiment: Experiment) -> Found:
    learners = list(filter(experiment.learns, experiment.blocks or ["shared"]))
    for name, players in experiment.baselines.items():
        if not isinstance(players, dict):
            continue
        if experiment.self_play:
            yield f"baselines.{name}", "must be one script or run, to take a whole side."
        # Only the environment shows the names of per-agent policies.
        elif set(players) != set(learners) and experiment.policies != "per_agent":
            text = "must name a player for each trainable policy, and no more"
            yield f"baselines.{name}", f"{text}: {', '.join(learners)}"


def _self_play(experiment: Experiment) -> Found:
    if not (settings := experiment.self_play):
        return
    scripts = [each for each in settings.opponents if each.lower() != RANDOM]
    for each in (each for each in scripts if ":" not in each or "://" in each):
        yield "self_play.opponents", f"holds {each}, not random or file.py:function."
    if len(settings.fixed_opponents) <= len(scripts):
        yield "self_play.opponents", "holds two of one name. Rename one."
    for path in ("self_play", "self_play.opponents", "self_play.sides"):
        if path in experiment.search.space:
            yield f"search.space.{path}", "would leave the trials no common opponents."
    if settings.latest == 1 and experiment.stop.score is not None and not experiment.score:
        yield "stop.score", "is never met: with self_play.latest: 1 there is no rating."
    why = "cannot be set so with self-play"
    if experiment.curriculum:
        yield "curriculum", f"{why}: ratings from two stages cannot be compared."
    if experiment.env.team_reward:
        fix = "Write null, and pay the teams in the environment."
        yield "env.team_reward", f"{why}: it would add up both sides' rewards. {fix}"
    if experiment.evaluation.every:
        fix = "The rating takes its place."
        yield "evaluation.every", f"{why}: the policy would meet only itself. {fix}"
    for name, block in experiment.blocks.items():
        if not block.learns:
            path = f"policies.{name}.{'fixed' if block.fixed else 'trainable'}"
            yield path, f"{why}: every policy learns. List scripts in self_play.opponents."


def _external(experiment: Experiment) -> Found:
    if not experiment.env.is_external:
        return
    examples = {"observation_space": "{box: {shape: [4]}}", "action_space": "{discrete: 2}"}
    for space, example in examples.items():
        declared = [getattr(block, space) for block in experiment.blocks.values()] or [None]
        if not getattr(experiment.env, space) and not all(declared):
            yield f"env.{space}", f"is missing. Write, for example: {example}"
    options, resources = experiment.rllib.env_runners, experiment.resources
    refused = {
        "policies": experiment.policies == "per_agent",
        "env.args": experiment.env.args,
        "env.randomize": experiment.env.randomize,
        "env.wrappers": experiment.env.wrappers,
        "env.batched": experiment.env.batched is True,
        "env.one_per_process": experiment.env.one_per_process,
        "curriculum": experiment.curriculum,
        "self_play": experiment.self_play,
        "evaluation.args": experiment.evaluation.args,
        "evaluation.every": experiment.evaluation.every,
        "evaluation.final_episodes": _sets_final_episodes(experiment),
        "baselines": experiment.baselines,
        "seeds": len(experiment.seeds) > 1,
        "search.space": experiment.search.space,
        "sampler": experiment.sampler == "rllib",
        "resources.address": resources.address,
        "resources.env_runners": resources.env_runners not in ("auto", 0),
        "resources.sample_ahead": resources.sample_ahead not in ("auto", 0),
        "resources.envs_per_runner": resources.envs_per_runner != "auto",
        "rllib.env_runners.batch_mode": options.batch_mode == "complete_episodes",
        "rllib.env_runners.sample_timeout_s": options.sample_timeout_s,
    }
    refused |= {f"policies.{name}.fixed": block.fixed for name, block in experiment.blocks.items()}
    for path in filter(refused.get, refused):
        why = "one trial on this machine learns from whatever episodes and agents the clients send"
        yield path, f"cannot be set so with env.source: external, where {why}."


def unread(experiment: Experiment) -> Iterator[Problem]:
    """Settings that the user wrote and that nothing in this trial would read."""
    return (Problem(path, f"would be ignored: {why}.") for path, why in _unread(experiment))


def _unread(experiment: Experiment) -> Found:
    policies = {name: experiment.settings_of(name) for name in with_networks(experiment)}
    for section in ("model", "training"):
        for key in getattr(experiment, section).model_fields_set:
            reasons = [why_unused(experiment, s, section, key) for s in policies.values()]
            if all(reasons):
                yield f"{section}.{key}", str(reasons[0])
        for name, block in experiment.blocks.items():
            for key in getattr(block, section).model_fields_set:
                if block.fixed:
                    yield f"policies.{name}.{section}.{key}", _NO_NETWORK
                elif reason := why_unused(experiment, policies[name], section, key):
                    yield f"policies.{name}.{section}.{key}", reason
    for name, block in experiment.blocks.items():
        if block.fixed and block.init_from:
            yield f"policies.{name}.init_from", _NO_NETWORK
        if block.init_policy and not (block.init_from or experiment.init_from):
            yield f"policies.{name}.init_policy", "set init_from"
    for name in () if experiment.env.is_external else experiment.server.model_fields_set:
        yield f"server.{name}", "it needs env.source: external"
    critics, search = {each.model.critic for each in policies.values()}, experiment.search
    if experiment.env.global_state == "mean" and "central" not in critics:
        yield "env.global_state", "it needs model.critic: central"
    if "every" in search.model_fields_set and not search.scheduler:
        yield "search.every", "set search.scheduler"
    if "reduction_factor" in search.model_fields_set and search.scheduler != "asha":
        yield "search.reduction_factor", "only ASHA reads it"
    if search.samples > 1 and all(each.grid for each in search.space.values()):
        yield "search.samples", "there is nothing random to draw. For repeats, use seeds"
    if experiment.framework != "tensorflow" and not experiment.rllib.framework.eager_tracing:
        yield "rllib.framework.eager_tracing", "it is read only by TensorFlow"
    if "episodes" in experiment.evaluation.model_fields_set and not experiment.evaluation.every:
        yield "evaluation.episodes", "set evaluation.every"


def why_unused(
    experiment: Experiment, policy: PolicySettings, section: str, key: str
) -> str | None:
    """Why a `model` or `training` key has no effect on a policy, if it has none."""
    model = policy.model
    if section == "training":
        if not policy.trainable:
            return "the policy is not trainable"
        if ONLY_FOR.get(key, experiment.algorithm) != experiment.algorithm:
            return f"only {ONLY_FOR[key]} reads it"
        if key == "lambda_" and experiment.algorithm == "APPO" and policy.training.gamma != "auto":
            return "only PPO reads it, and APPO with training.gamma: auto"
        if key in ("kl_coeff", "kl_target") and not policy.training.use_kl_loss:
            return "it needs training.use_kl_loss: true"
        if key == "anchor_iterations" and not policy.training.anchor_coeff:
            is_default = policy.training.anchor_iterations == ANCHOR_ITERATIONS
            if not (is_default and policy.training.gamma == "auto"):
                return "it needs training.anchor_coeff"
        if key == "minibatch_size" and policy.training.num_minibatches:
            return "training.num_minibatches takes its place, unless that is null"
        if key == "anneal_lr" and policy.training.anneal_lr:
            if isinstance(policy.training.lr, list):
                return "training.lr is a schedule already"
            if not experiment.stop.has_budget:
                return "it needs stop.iterations, stop.env_steps or stop.time"
        return None
    needs_lstm = key.startswith("lstm_") or key == "max_seq_len"
    if needs_lstm and getattr(model, key) and not (model.rnn or model.custom):
        return "it needs model.rnn"
    is_built_in = (key, getattr(model, key)) in (("layer_norm", True), ("init", "orthogonal"))
    if is_built_in and model.custom:
        return "only the built-in network has it, not model.custom"
    if key in ("attention_size", "neighbour_action") and not model.attends:
        return "it needs model.encoder: attention"
    is_for_custom = key in ("custom_model_config", "custom_inputs")
    if is_for_custom and getattr(model, key) != getattr(Model(), key) and not model.custom:
        return "it needs model.custom"
    return None
