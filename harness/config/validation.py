"""Checks across settings: those that cannot be combined, and those that would have no effect."""

import re
from collections.abc import Iterator

from harness.config.document import leaves
from harness.config.messages import Problem
from harness.config.metrics import curriculum_metric_problem, score_problem
from harness.config.policy import Model
from harness.config.self_play import RANDOM
from harness.config.settings import Experiment, PolicySettings

ONLY_FOR = dict.fromkeys(["lambda_", "vf_clip_param", "target_kl"], "PPO") | dict.fromkeys(
    [
        "vtrace_clip_rho_threshold",
        "vtrace_clip_pg_rho_threshold",
        "target_network_update_freq",
        "tau",
    ],
    "APPO",
)
_ADDRESS = re.compile(r"auto|([\w.-]+|\[[\da-fA-F:]+\]):\d{1,5}")
_NO_NETWORK = "the policy is fixed, and has no network"
_SPACES = ("observation_space", "action_space")
POLICY_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]*")


def conflicts(experiment: Experiment) -> Iterator[Problem]:
    """Settings that cannot be honoured."""
    if not _ADDRESS.fullmatch(experiment.resources.address or "auto"):
        yield Problem(
            ("resources", "address"),
            "must be the head's host:port, or auto. Ray Client (ray://) is not supported.",
        )
    yield from _external_conflicts(experiment)
    yield from _env_conflicts(experiment)
    if experiment.score and (text := score_problem(experiment, experiment.score.metric)):
        yield Problem(("score",), text)
    yield from _curriculum_conflicts(experiment)
    yield from _self_play_conflicts(experiment)
    yield from _baseline_conflicts(experiment)
    if len(set(experiment.seeds)) < len(experiment.seeds):
        yield Problem(("seeds",), "holds a seed twice.")
    if experiment.resources.gpu == "none" and experiment.resources.gpus_per_trial != "auto":
        yield Problem(("resources", "gpus_per_trial"), "asks for a GPU, but resources.gpu is none.")
    if experiment.blocks and not any(block.learns for block in experiment.blocks.values()):
        yield Problem(("policies",), "has no trainable policy, so nothing would learn.")
    for name, block in experiment.blocks.items():
        if not POLICY_NAME.fullmatch(name):
            yield Problem(("policies", name), "needs a name of letters, digits, _ and -.")
        if "train_batch_size" in block.training.model_fields_set:
            yield Problem(
                ("policies", name, "training", "train_batch_size"),
                "counts steps of the environment, which all policies share. "
                "Its home is training.train_batch_size.",
            )
        if block.fixed and block.fixed != "random" and ":" not in block.fixed:
            yield Problem(
                ("policies", name, "fixed"),
                "must be random or file.py:function. For a policy of another run, write "
                "init_from: RUN and trainable: false.",
            )
        if block.fixed and block.trainable and "trainable" in block.model_fields_set:
            yield Problem(("policies", name, "trainable"), "cannot be true for a fixed policy.")
    for policy in with_networks(experiment):
        for setting, text in _model_conflicts(experiment, experiment.settings_of(policy).model):
            own = policy and setting in experiment.blocks[policy].model.model_fields_set
            yield Problem(
                ("policies", policy, "model", setting) if own else ("model", setting), text
            )
        settings = experiment.settings_of(policy)
        is_keras = settings.model.custom and experiment.framework == "tensorflow"
        if is_keras and settings.training.precision != "float32":
            own = policy and "precision" in experiment.blocks[policy].training.model_fields_set
            yield Problem(
                (*(("policies", policy) if own else ()), "training", "precision"),
                "would not reach a custom Keras model. Give its layers dtype='mixed_bfloat16'.",
            )
    if experiment.resources.gpu == "none" and experiment.resources.act_on == "gpu":
        yield Problem(("resources", "act_on"), "asks for a GPU, but resources.gpu is none.")
    for path in experiment.rllib.connectors():
        key = tuple(path.split("."))
        if experiment.framework != "torch":
            yield Problem(key, "is read only with framework: torch.")
        if experiment.evaluation.every:
            yield Problem(key, "would be left out of evaluation. Remove evaluation.every.")
        if "env_runners" in path and (experiment.baselines or _sets_final_episodes(experiment)):
            yield Problem(
                key,
                "would be left out of the final evaluation. Remove baselines and "
                "evaluation.final_episodes.",
            )


def _sets_final_episodes(experiment: Experiment) -> bool:
    return experiment.evaluation.final_episodes not in ("auto", 0)


def with_networks(experiment: Experiment) -> list[str]:
    """The names of the policies that are not fixed, or one empty name if none is named."""
    return [name for name, block in experiment.blocks.items() if not block.fixed] or [""]


def _model_conflicts(experiment: Experiment, model: Model) -> Iterator[tuple[str, str]]:
    if experiment.framework == "torch" and model.custom and model.rnn:
        yield "rnn", "cannot wrap a custom RLModule. Give the module its own get_initial_state()."
    elif model.custom and model.rnn == "gru":
        yield "rnn", "is gru, but RLlib can wrap a custom model only in an LSTM. Write rnn: lstm."
    for setting, value in (("critic", "central"), ("encoder", "attention")):
        if getattr(model, setting) == value and model.custom:
            yield setting, f"is {value}, which only the built-in network has, not model.custom."
    if model.critic == "central" and model.vf_share_layers:
        yield "critic", "is central, so the actor cannot share its layers. Remove vf_share_layers."
    if model.encoder == "attention" and experiment.rllib.env_runners.env_to_module_connector:
        yield "encoder", "is attention, which cannot find the lists in a connector's output."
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
            yield "custom_inputs", f"is raw, but {other} changes the model's input. Remove one."


def _env_conflicts(experiment: Experiment) -> Iterator[Problem]:
    env, copies = experiment.env, experiment.resources.envs_per_runner
    if env.one_per_process and copies not in ("auto", 1):
        yield Problem(
            ("resources", "envs_per_runner"),
            f"is {copies}, but env.one_per_process allows one. Raise resources.env_runners.",
        )
    not_with_batched = {
        "resources.envs_per_runner": copies not in ("auto", 1)
        and "a runner has one object. Set its number of worlds in env.args",
        "env.randomize": env.randomize and "one object cannot give each world its own arguments",
        "self_play": experiment.self_play and "its worlds cannot each have an opponent",
        "rllib.env_runners.batch_mode": experiment.rllib.env_runners.batch_mode
        == "complete_episodes"
        and "its worlds' episodes need not end together",
    }
    for path, reason in not_with_batched.items():
        if reason and env.batched is True:
            yield Problem(
                tuple(path.split(".")), f"does not go with a batched environment: {reason}."
            )
    for name, distribution in env.randomize.items():
        if distribution.grid:
            yield Problem(
                ("env", "randomize", name), "is a grid, which is not drawn. Write choice."
            )
        if f"env.args.{name}" in experiment.search.space:
            yield Problem(("env", "randomize", name), "would replace the value in search.space.")


def _curriculum_conflicts(experiment: Experiment) -> Iterator[Problem]:
    if not (curriculum := experiment.curriculum):
        return
    if text := curriculum_metric_problem(experiment, curriculum.metric):
        yield Problem(("curriculum", "metric"), text)
    for number, stage in enumerate(curriculum.stages):
        at, is_last = ("curriculum", "stages", str(number)), number == len(curriculum.stages) - 1
        if stage.until is None and not is_last:
            yield Problem(at, "needs `until`, or the stages after it would never begin.")
        if stage.until is not None and is_last:
            yield Problem(
                (*at, "until"), "would be ignored: no stage follows. To end there, set stop.score."
            )
        for name in experiment.env.randomize.keys() & dict(leaves(stage.args)):
            yield Problem((*at, "args", name), "would be ignored: env.randomize draws it.")
    staged = [dict(leaves(stage.args, ("env", "args"))) for stage in curriculum.stages]
    for path in set(experiment.search.space).intersection(*staged):
        yield Problem(("search", "space", path), "would be ignored: every stage replaces it.")


def _baseline_conflicts(experiment: Experiment) -> Iterator[Problem]:
    learners = list(filter(experiment.learns, experiment.blocks or ["shared"]))
    for name, players in experiment.baselines.items():
        if not isinstance(players, dict):
            continue
        if experiment.self_play:
            yield Problem(("baselines", name), "must be one script or run, to take a whole side.")
        # Only the environment shows the names of per-agent policies.
        elif set(players) != set(learners) and experiment.policies != "per_agent":
            yield Problem(
                ("baselines", name),
                f"must name a player for each trainable policy, and no more: {', '.join(learners)}",
            )


def _self_play_conflicts(experiment: Experiment) -> Iterator[Problem]:
    if not (settings := experiment.self_play):
        return
    scripts = [each for each in settings.opponents if each.lower() != RANDOM]
    for each in (each for each in scripts if ":" not in each or "://" in each):
        yield Problem(("self_play", "opponents"), f"holds {each}, not random or file.py:function.")
    if len(settings.fixed_opponents) <= len(scripts):
        yield Problem(("self_play", "opponents"), "holds two of one name. Rename one.")
    for path in {"self_play", "self_play.opponents", "self_play.sides"} & {
        *experiment.search.space
    }:
        yield Problem(("search", "space", path), "would leave the trials no common opponents.")
    if settings.latest == 1 and experiment.stop.score is not None and not experiment.score:
        yield Problem(
            ("stop", "score"), "is never met: with self_play.latest: 1 there is no rating."
        )
    refused: dict[tuple[str, ...], object] = {
        ("curriculum",): experiment.curriculum and "ratings from two stages cannot be compared",
        ("env", "team_reward"): experiment.env.team_reward
        and "it would add up both sides' rewards. Write null, and pay the teams in the environment",
        ("evaluation", "every"): experiment.evaluation.every
        and "the policy would meet only itself. The rating takes its place",
    }
    for name, block in experiment.blocks.items():
        if not block.learns:
            setting = "fixed" if block.fixed else "trainable"
            refused["policies", name, setting] = (
                "every policy learns. List scripts in self_play.opponents"
            )
    for key, reason in refused.items():
        if reason:
            yield Problem(key, f"cannot be set so with self-play: {reason}.")


def _external_conflicts(experiment: Experiment) -> Iterator[Problem]:
    if not experiment.env.is_external:
        return
    for space in _SPACES:
        declared = [getattr(block, space) for block in experiment.blocks.values()] or [None]
        if not getattr(experiment.env, space) and not all(declared):
            example = "{box: {shape: [4]}}" if space == "observation_space" else "{discrete: 2}"
            yield Problem(("env", space), f"is missing. Write, for example: {example}")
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
        "resources.envs_per_runner": resources.envs_per_runner != "auto",
        "rllib.env_runners.batch_mode": options.batch_mode == "complete_episodes",
        "rllib.env_runners.sample_timeout_s": options.sample_timeout_s,
    }
    refused |= {f"policies.{name}.fixed": block.fixed for name, block in experiment.blocks.items()}
    for path in filter(refused.get, refused):
        yield Problem(
            tuple(path.split(".")),
            "cannot be set so with env.source: external, where one trial on this machine learns "
            "from whatever episodes and agents the clients send.",
        )


def unread(experiment: Experiment) -> Iterator[Problem]:
    """Settings that the user wrote and that nothing in this trial would read."""
    policies = {name: experiment.settings_of(name) for name in with_networks(experiment)}
    for section in ("model", "training"):
        for key in getattr(experiment, section).model_fields_set:
            reasons = [why_unused(experiment, s, section, key) for s in policies.values()]
            if all(reasons):
                yield Problem((section, key), f"would be ignored: {reasons[0]}.")
        for name, block in experiment.blocks.items():
            for key in getattr(block, section).model_fields_set:
                reason = (
                    _NO_NETWORK
                    if block.fixed
                    else why_unused(experiment, policies[name], section, key)
                )
                if reason:
                    yield Problem(("policies", name, section, key), f"would be ignored: {reason}.")
    yield from _unread_elsewhere(experiment)


def _unread_elsewhere(experiment: Experiment) -> Iterator[Problem]:
    for name, block in experiment.blocks.items():
        if block.fixed and block.init_from:
            yield Problem(("policies", name, "init_from"), f"would be ignored: {_NO_NETWORK}.")
        if block.init_policy and not (block.init_from or experiment.init_from):
            yield Problem(("policies", name, "init_policy"), "would be ignored: set init_from.")
    if not experiment.env.is_external:
        for name in experiment.server.model_fields_set:
            yield Problem(("server", name), "would be ignored: it needs env.source: external.")
    critics = {experiment.settings_of(name).model.critic for name in with_networks(experiment)}
    if experiment.env.global_state == "mean" and "central" not in critics:
        yield Problem(("env", "global_state"), "would be ignored: it needs model.critic: central.")
    search = experiment.search
    if "every" in search.model_fields_set and not search.scheduler:
        yield Problem(("search", "every"), "would be ignored: set search.scheduler.")
    if "reduction_factor" in search.model_fields_set and search.scheduler != "asha":
        yield Problem(("search", "reduction_factor"), "would be ignored: only ASHA reads it.")
    if experiment.framework != "tensorflow" and not experiment.rllib.framework.eager_tracing:
        yield Problem(("rllib", "framework", "eager_tracing"), "is read only by TensorFlow.")
    if "episodes" in experiment.evaluation.model_fields_set and not experiment.evaluation.every:
        yield Problem(("evaluation", "episodes"), "would be ignored: set evaluation.every.")
    space = experiment.search.space.values()
    if experiment.search.samples > 1 and all(distribution.grid for distribution in space):
        yield Problem(("search", "samples"), "has nothing random to draw. For repeats, use seeds.")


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
        if key in ("kl_coeff", "kl_target") and not policy.training.use_kl_loss:
            return "it needs training.use_kl_loss: true"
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
    if model.custom and (key, getattr(model, key)) in (
        ("layer_norm", True),
        ("init", "orthogonal"),
    ):
        return "only the built-in network has it, not model.custom"
    if key in ("attention_size", "neighbour_action") and not model.attends:
        return "it needs model.encoder: attention"
    is_for_custom = key in ("custom_model_config", "custom_inputs")
    if is_for_custom and getattr(model, key) != getattr(Model(), key) and not model.custom:
        return "it needs model.custom"
    return None
