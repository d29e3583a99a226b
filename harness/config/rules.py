"""Rules that span settings: what cannot be combined, and what nothing would read."""

import re
from collections.abc import Iterator

from harness.config.problems import Problem
from harness.config.settings import Experiment, PolicySettings

ONLY_FOR = dict.fromkeys(["lambda_", "vf_clip_param"], "PPO") | dict.fromkeys(
    [
        "vtrace_clip_rho_threshold",
        "vtrace_clip_pg_rho_threshold",
        "target_network_update_freq",
        "tau",
    ],
    "APPO",
)
POLICY_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]*")


def conflicts(experiment: Experiment) -> Iterator[Problem]:
    """Settings that cannot be honoured."""
    if experiment.resources.address is not None:
        yield Problem(("resources", "address"), "is not supported: each run starts its own Ray.")
    if experiment.search.scheduler is not None:
        yield Problem(("search", "scheduler"), "is not supported: each trial runs to its stop.")
    if experiment.env.source == "external":
        yield Problem(("env", "source"), "external is not supported. Name a Python environment.")
    if len(set(experiment.seeds)) < len(experiment.seeds):
        yield Problem(("seeds",), "holds a seed twice.")
    if experiment.resources.gpu == "none" and experiment.resources.gpus_per_trial != "auto":
        yield Problem(("resources", "gpus_per_trial"), "asks for a GPU, but resources.gpu is none.")
    if experiment.blocks and not any(block.trainable for block in experiment.blocks.values()):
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
    for policy in list(experiment.blocks) or [""]:
        model = experiment.settings_of(policy).model
        if experiment.framework == "torch" and model.custom and model.use_lstm:
            own = policy and "use_lstm" in experiment.blocks[policy].model.model_fields_set
            yield Problem(
                ("policies", policy, "model", "use_lstm") if own else ("model", "use_lstm"),
                "cannot wrap a custom RLModule. Give the module its own get_initial_state().",
            )
    for path in experiment.rllib.connectors():
        key = tuple(path.split("."))
        if experiment.framework != "torch":
            yield Problem(key, "is read only with framework: torch.")
        if experiment.evaluation.every:
            yield Problem(key, "would be left out of evaluation. Remove evaluation.every.")


def unread(experiment: Experiment) -> Iterator[Problem]:
    """Settings that the user wrote and that nothing in this trial would read."""
    policies = {name: experiment.settings_of(name) for name in list(experiment.blocks) or [""]}
    for section in ("model", "training"):
        for key in getattr(experiment, section).model_fields_set:
            reasons = [why_unread(experiment, s, section, key) for s in policies.values()]
            if all(reasons):
                yield Problem((section, key), f"would be ignored: {reasons[0]}.")
        for name, block in experiment.blocks.items():
            for key in getattr(block, section).model_fields_set:
                if reason := why_unread(experiment, policies[name], section, key):
                    yield Problem(("policies", name, section, key), f"would be ignored: {reason}.")
    if experiment.framework != "tensorflow" and not experiment.rllib.framework.eager_tracing:
        yield Problem(("rllib", "framework", "eager_tracing"), "is read only by TensorFlow.")
    if "episodes" in experiment.evaluation.model_fields_set and not experiment.evaluation.every:
        yield Problem(("evaluation", "episodes"), "would be ignored: set evaluation.every.")
    space = experiment.search.space.values()
    if experiment.search.samples > 1 and all(distribution.grid for distribution in space):
        yield Problem(("search", "samples"), "has nothing random to draw. For repeats, use seeds.")


def why_unread(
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
        return None
    needs_lstm = key.startswith("lstm_") or key == "max_seq_len"
    if needs_lstm and getattr(model, key) and not (model.use_lstm or model.custom):
        return "it needs model.use_lstm: true"
    if key == "custom_model_config" and model.custom_model_config and not model.custom:
        return "it needs model.custom"
    return None
