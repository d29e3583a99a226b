"""Plans a study's processes, GPUs and memory for a machine, with a reason for each choice.

Planning is a pure function: it reads nothing but its arguments.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, NoReturn

from harness.config import Experiment, Study
from harness.errors import ConfigError, HardwareError
from harness.hardware import Inventory, Node
from harness.hardware.inventory import visible_only
from harness.hardware.selection import GIB, GPU_MEMORY_PER_TRIAL
from harness.wording import plural

Sampler = Literal["columnar", "rllib"]

MEMORY_PER_PROCESS = GIB
"""About what a process needs once it has imported RLlib and a framework."""
GPU_CONTEXT = GIB // 2
"""What CUDA takes for each process, outside the framework's own limit."""
MIN_OBJECT_STORE, MAX_OBJECT_STORE = 128 << 20, 8 * GIB
MIN_FRAGMENT_LENGTH = 100
"""The fewest steps per environment and iteration. Shorter fragments rely more on bootstrapping."""
MAX_RUNNERS, MAX_ENVS, MAX_THREADS = 16, 8, 8
MAX_ENVS_IN_SELF_PLAY = 32
"""The games are divided among several networks, each of which needs a batch."""


class Footprint(NamedTuple):
    """The bytes that a trial's batch, networks and environments take."""

    host: int = 0
    gpu: int = 0
    runner: int = 0
    """What each further runner would add to `host`."""


@dataclass(frozen=True)
class TrialPlan:
    sampler: Sampler = "columnar"
    env_runners: int = 0
    envs_per_runner: int = 1
    learner_cpus: int = 1
    learner_threads: int = 1
    gpus: float = 0
    gpu_memory: int | None = None
    """The most bytes that the learner may take, when it shares a GPU."""
    finish_episodes_every: int | None = None
    """Under PBT: the iterations after which a trial ends its episodes and frees its process."""

    def bundles(self) -> list[dict[str, float]]:
        """What to reserve from Ray: the learner's resources, then each runner's."""
        learner = {"CPU": float(self.learner_cpus)} | ({"GPU": self.gpus} if self.gpus else {})
        return [learner, *({"CPU": 1.0} for _ in range(self.env_runners))]

    def shares(self, batch: int, runners: int | None = None) -> list[int]:
        """Each remote runner's steps, which add up to the batch exactly."""
        unit = self.envs_per_runner if self.sampler == "rllib" else 1
        runners = runners or self.env_runners
        each, extra = divmod(batch // unit, runners)
        return [unit * (each + (runner < extra)) for runner in range(runners)]

    def fits(self, nodes: Sequence[Node]) -> bool:
        """Whether Ray could place the trial on those nodes, if they were idle."""
        has_host = any(n.cores >= self.learner_cpus and n.cards >= self.gpus for n in nodes)
        return has_host and sum(n.cores for n in nodes) >= self.learner_cpus + self.env_runners


@dataclass(frozen=True)
class Choice:
    what: str
    value: str
    reason: str


@dataclass(frozen=True)
class Plan:
    num_cpus: int
    num_gpus: int
    object_store_memory: int
    concurrent_trials: int
    trials: dict[str, TrialPlan]
    choices: tuple[Choice, ...]
    gpu_variables: dict[str, str] = field(default_factory=dict)
    """Environment variables for a private Ray, which assigns the first visible GPU with room."""
    holds_population: bool = False
    """Whether all of PBT's trials keep their processes while they wait for their turn."""


def check_request(study: Study, inventory: Inventory) -> None:
    """Raise if the machine lacks what `resources` asks for. This needs no probe."""
    if inventory.nodes and not _learner_nodes(inventory):
        raise HardwareError(
            "No node of the cluster offers a CPU for the learner, beside a GPU if it has any.\n"
            "  Fix: add a worker, or start a node with --cpus 1 or more."
        )

    def refuse(setting: str, problem: str, fix: str) -> NoReturn:
        raise HardwareError(
            f"resources.{setting} is {problem}.\n  Fix: --set resources.{setting}={fix}"
        )

    cores, most_threads = inventory.cores, _most_threads(inventory)
    for asked in (each.resources for each in study.variants()):
        runners, share, threads = asked.env_runners, asked.gpus_per_trial, asked.learner_threads
        if runners != "auto" and runners >= cores:
            needs = f"which needs {runners + 1} cores with the learner's, and there are {cores}"
            refuse("env_runners", f"{runners}, {needs}", f"{cores - 1}, or auto.")
        if asked.act_on == "gpu" and not inventory.gpus:
            refuse("act_on", f"gpu, but {inventory.why_no_gpu}", "auto")
        if share != "auto" and not inventory.gpus:
            refuse("gpus_per_trial", f"{share:g}, but {inventory.why_no_gpu}", "auto")
        if share != "auto" and share > 1:
            several = f"There are {len(inventory.gpus)}, and several trials can use one each"
            problem = f"{share:g}, but a trial learns on one GPU at most. {several}"
            refuse("gpus_per_trial", problem, "1")
        if threads != "auto" and threads > most_threads:
            problem = f"{threads}, and the learner's machine has {most_threads} cores"
            refuse("learner_threads", problem, f"{most_threads}, or auto.")


def make_plan(
    study: Study,
    inventory: Inventory,
    hooks: Mapping[str, str] = {},
    footprint: Footprint = Footprint(),  # noqa: B008
) -> Plan:
    """`hooks` maps a trial's id to a user callback that needs RLlib's sampler, if it has one.
    `footprint` is the memory that the largest trial needs with no runner."""
    check_request(study, inventory)
    at_once, why_at_once = _concurrency(study, inventory, footprint)
    search, count, alive = study.experiment.search, len(study.trials), at_once
    is_pbt, is_local = search.scheduler == "pbt", not inventory.nodes
    # A trial of PBT that waits for its turn needs memory, but no core.
    many_cores = replace(inventory, cores=inventory.cores * count)
    if is_pbt and is_local and _concurrency(study, many_cores, footprint)[0] == count:
        alive = count
    holds_population = is_pbt and alive == count
    period = search.every if is_pbt and not holds_population else None
    offered = inventory.gpus[:1] if count == 1 and is_local else inventory.gpus
    gpus, gpu_memory, device = _gpu_share(
        study.experiment, replace(inventory, gpus=offered, cores=max(inventory.cores, alive)), alive
    )
    cores = inventory.cores // at_once
    spare_memory = inventory.memory // alive - footprint.host - MEMORY_PER_PROCESS
    most_runners = max(0, spare_memory // (MEMORY_PER_PROCESS + footprint.runner))

    def plan_trial(experiment: Experiment, hook: str | None) -> tuple[TrialPlan, list[Choice]]:
        sampler, why_sampler = choose_sampler(experiment, hook)
        runners, why_runners = _runners(experiment, cores, most_runners)
        envs, why_envs = _envs(experiment, sampler, runners)
        cpus = cores - runners
        # PPO's runners are idle while it learns, so its learner may use their cores.
        free = cores if experiment.algorithm == "PPO" else cpus
        if nodes := _learner_nodes(inventory):
            # A learner's cores must all be on one node, whose other cores any trial may be using.
            per_node = max(node.cards for node in nodes) * math.floor(1 / gpus) if gpus else at_once
            room = min(node.cores for node in nodes) // min(at_once, per_node)
            free = cpus = max(1, min(cpus, room, MAX_THREADS))
        threads, why_threads = _threads(experiment, inventory, free)
        return TrialPlan(sampler, runners, envs, cpus, threads, gpus, gpu_memory, period), [
            Choice("sampler", sampler, why_sampler),
            Choice("env runners", str(runners), why_runners),
            Choice("envs per runner", str(envs), why_envs),
            Choice("learner threads", str(threads), why_threads),
        ]

    choices, trials = [device], {}
    for trial in study.trials:
        trials[trial.id], reasons = plan_trial(trial.experiment, hooks.get(trial.id))
        choices += reasons
    for extreme in study.extremes:  # A search may reach it, so it must have a plan too.
        plan_trial(extreme, None)
    choices.append(Choice("trials at once", f"{at_once} of {count}", why_at_once))
    if holds_population:
        choices.append(Choice("PBT's episodes", "outlast a round", "every trial keeps its process"))
    elif is_pbt:
        reason = "trials take turns, in new processes"
        choices.append(Choice("PBT's episodes", "end with a round", reason))
    if is_local:
        store, why_store = object_store(inventory)
        choices.append(Choice("object store", f"{store / GIB:.1f} GiB", why_store))
    else:
        store, listed = 0, (f"{n.name}: {n.cores} CPUs, {n.cards} GPUs" for n in inventory.nodes)
        choices.append(Choice("cluster", f"{len(inventory.nodes)} nodes", "; ".join(listed)))
    # PBT has all its trials waiting in Ray, which would start more of them on any spare cores.
    num_cpus = cores * alive if is_pbt and is_local else inventory.cores
    first_reasons: dict[tuple[str, str], Choice] = {}
    for choice in choices:  # A search would otherwise list one value with each trial's numbers.
        first_reasons.setdefault((choice.what, choice.value), choice)
    unique, num_gpus = tuple(first_reasons.values()), len(inventory.gpus)
    variables = visible_only(inventory.gpus if is_local else ())
    return Plan(num_cpus, num_gpus, store, at_once, trials, unique, variables, holds_population)


def _threads(experiment: Experiment, inventory: Inventory, free: int) -> tuple[int, str]:
    if (asked := experiment.resources.learner_threads) != "auto":
        return asked, "as set"
    if limit := inventory.thread_limit:
        most = _most_threads(inventory)
        return min(limit, most), f"OMP_NUM_THREADS is {limit}, on {plural(most, 'core')}"
    return min(free, MAX_THREADS), f"cores free while it learns, up to {MAX_THREADS}"


def _most_threads(inventory: Inventory) -> int:
    return max((node.cores for node in _learner_nodes(inventory)), default=inventory.cores)


def _learner_nodes(inventory: Inventory) -> list[Node]:
    """The nodes of a cluster that a learner can be on."""
    return [node for node in inventory.nodes if node.cores and (node.cards or not inventory.gpus)]


def _learner_capacity(inventory: Inventory, per_gpu: int) -> int:
    """How many learners the GPUs can hold."""
    nodes = inventory.nodes or [Node("", inventory.cores, len(inventory.gpus))]
    return sum(min(node.cores, per_gpu * node.cards) for node in nodes)


def _concurrency(study: Study, inventory: Inventory, footprint: Footprint) -> tuple[int, str]:
    resources = study.experiment.resources
    runners = 0 if resources.env_runners == "auto" else resources.env_runners
    processes, share = 1 + runners, resources.gpus_per_trial
    memory = processes * MEMORY_PER_PROCESS + footprint.host + runners * footprint.runner
    limits = {
        "that is all of them": len(study.trials),
        f"a trial needs {processes} of the {inventory.cores} cores": inventory.cores // processes,
        "memory holds no more": inventory.memory // memory,
    }
    if inventory.gpus:
        # The footprint is a low estimate.
        needed = max(GPU_MEMORY_PER_TRIAL, 2 * footprint.gpu + GPU_CONTEXT)
        by_memory = inventory.free_gpu_memory // needed
        per_gpu = max(1, by_memory if share == "auto" else math.floor(1 / share))
        limits[f"a GPU holds {per_gpu}"] = per_gpu * len(inventory.gpus)
        limits["each learner needs a core beside its GPU"] = _learner_capacity(inventory, per_gpu)
    reason = min(limits, key=limits.__getitem__)
    return max(1, limits[reason]), reason


def _gpu_share(
    experiment: Experiment, inventory: Inventory, at_once: int
) -> tuple[float, int | None, Choice]:
    if not inventory.gpus:
        return 0, None, Choice("learner", "CPU", inventory.why_no_gpu)
    asked = experiment.resources.gpus_per_trial
    per_gpu = next(n for n in range(1, at_once + 1) if _learner_capacity(inventory, n) >= at_once)
    share = 1 / per_gpu if asked == "auto" else asked
    # Ray counts in ten-thousandths, and three of 0.3334 would not fit on a GPU.
    share = max(1, math.floor(share * 10_000 + 1e-6)) / 10_000
    names = " or ".join(sorted({gpu.name for gpu in inventory.gpus}))
    free, cap, reason = inventory.free_gpu_memory, None, "it ran a test kernel"
    if share < 1 and free:
        cap = max(int(free * share) - GPU_CONTEXT, int(free * share) // 2)
        reason += f"; each trial may take {cap / GIB:.1f} GiB"
    return share, cap, Choice("learner", f"{share:g} GPU ({names})", reason)


def choose_sampler(experiment: Experiment, hook: str | None) -> tuple[Sampler, str]:
    need = next(iter(experiment.rllib.connectors()), hook)
    if experiment.sampler == "columnar" and need:
        raise ConfigError(f"sampler is columnar, but {need} needs RLlib's. Write: sampler: auto")
    models = [experiment.settings_of(name).model for name in list(experiment.blocks) or [""]]
    columnar_only = {
        "env.source: external": experiment.env.is_external,
        "self_play": experiment.self_play,
        "A batched environment": experiment.env.batched is True,
        "model.critic: central": any(model.critic == "central" for model in models),
    }
    for setting, is_used in columnar_only.items():
        if is_used and (need or experiment.sampler == "rllib"):
            raise ConfigError(
                f"{setting} needs the columnar sampler, and {need or 'sampler: rllib'} bars it."
            )
    if experiment.sampler != "auto":
        return experiment.sampler, "as set"
    return ("rllib", f"{need} needs it") if need else ("columnar", "no setting needs RLlib's")


def _runners(experiment: Experiment, cores: int, most_by_memory: int) -> tuple[int, str]:
    asked, batch = experiment.resources.env_runners, experiment.batch_size
    if experiment.env.is_external:
        return 0, "the clients are the runners"
    if asked != "auto":
        if asked > batch:
            raise ConfigError(
                f"resources.env_runners is {asked}, more than the batch's {batch} steps."
            )
        return asked, "as set"
    needs_a_runner = cores > 1 and experiment.env.one_per_process and evaluates(experiment)
    for_evaluation = "env.one_per_process leaves the learner's process to evaluation"
    if experiment.env.batched is True and needs_a_runner:
        return 1, for_evaluation
    if experiment.env.batched is True:
        return 0, "the environment is batched, so one process has all of its worlds"
    envs = experiment.resources.envs_per_runner
    least_steps = MIN_FRAGMENT_LENGTH * (1 if envs == "auto" else envs)
    limits = {
        f"the trial has {cores} cores, and the learner takes one": cores - 1,
        "memory holds no more": most_by_memory,
        "more would cut trajectories short": batch // least_steps,
        "more gain little": MAX_RUNNERS,
    }
    reason = min(limits, key=limits.__getitem__)
    if limits[reason] <= 1 < cores and experiment.rllib.env_runners.sample_timeout_s:
        return 1, "sample_timeout_s can only stop a runner in a process of its own"
    if limits[reason] <= 1 and needs_a_runner:
        return 1, for_evaluation
    if limits[reason] == 1 and experiment.algorithm == "PPO":
        return 0, "the learner's process samples, as PPO would only wait for a single runner"
    return limits[reason], reason


def evaluates(experiment: Experiment) -> bool:
    """Whether episodes are played beside training's: to evaluate, or to confirm a threshold."""
    stop = experiment.stop
    confirms = experiment.curriculum or stop.score is not None or stop.return_ is not None
    return bool(experiment.evaluation.every or confirms)


def _envs(experiment: Experiment, sampler: Sampler, runners: int) -> tuple[int, str]:
    asked, batch = experiment.resources.envs_per_runner, experiment.batch_size
    if experiment.env.is_external:
        return 1, "the clients have the environments"
    if experiment.env.one_per_process:
        return 1, "env.one_per_process is set"
    if experiment.env.batched is True:
        return 1, "one object steps all the worlds"
    steps = batch // max(1, runners)
    fitting = range(1, steps + 1)
    rule = f"a runner has only {steps} steps an iteration"
    if sampler == "rllib" and experiment.rllib.env_runners.batch_mode == "complete_episodes":
        fitting, rule = range(1, 2), "RLlib's sampler plays whole episodes one at a time"
    elif sampler == "rllib":
        rule = f"RLlib's sampler needs it to divide the batch of {batch} among the runners"

    def largest_up_to(most: int) -> int:
        return max(n for n in fitting[:most] if sampler == "columnar" or batch % n == 0)

    if asked == "auto":
        most = MAX_ENVS_IN_SELF_PLAY if experiment.self_play else MAX_ENVS
        count = largest_up_to(max(1, min(most, steps // MIN_FRAGMENT_LENGTH)))
        return count, f"they share each forward pass, and get {steps // count} steps an iteration"
    if (count := largest_up_to(asked)) != asked:
        raise ConfigError(
            f"resources.envs_per_runner is {asked}, but {rule}. Write {count}, or auto."
        )
    return asked, "as set"


def object_store(inventory: Inventory) -> tuple[int, str]:
    """Its size in bytes, and why."""
    wanted = max(MIN_OBJECT_STORE, min(MAX_OBJECT_STORE, inventory.memory // 5))
    room = int(0.8 * inventory.shared_memory)
    if room < MIN_OBJECT_STORE:
        return wanted, (
            f"on disk, which is slow: shared memory has only {inventory.shared_memory >> 20} MiB "
            "(in Docker, raise shm_size)"
        )
    if room < wanted:
        return room, "four fifths of the free shared memory"
    return wanted, f"a fifth of the free memory, up to {MAX_OBJECT_STORE // GIB} GiB"
