"""Plans a study's processes, GPUs and memory for a machine, with a reason for each choice.

Planning is a pure function: it reads nothing but its arguments.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from harness.config import Experiment, Study
from harness.errors import ConfigError, HardwareError
from harness.hardware import Inventory, Node
from harness.hardware.inventory import visible_only
from harness.hardware.selection import GIB, GPU_MEMORY_PER_TRIAL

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


def make_plan(
    study: Study,
    inventory: Inventory,
    hooks: Mapping[str, str] = {},
    footprint: Footprint = Footprint(),  # noqa: B008
) -> Plan:
    """`hooks` maps a trial's id to a user callback that needs RLlib's sampler, if it has one.
    `footprint` is the memory that the largest trial needs."""
    at_once, why_at_once = _concurrency(study, inventory, footprint)
    search, alive = study.experiment.search, at_once
    is_pbt = search.scheduler == "pbt"
    if is_pbt and not inventory.nodes:
        # A trial that waits for its turn needs memory, but no core.
        many_cores = replace(inventory, cores=inventory.cores * len(study.trials))
        if _concurrency(study, many_cores, footprint)[0] == len(study.trials):
            alive = len(study.trials)
    holds_population = is_pbt and alive == len(study.trials)
    is_alone = len(study.trials) == 1 and not inventory.nodes
    offered = replace(inventory, gpus=inventory.gpus[:1]) if is_alone else inventory
    gpus, gpu_memory, device = _gpu_share(
        study.experiment, replace(offered, cores=max(offered.cores, alive)), alive
    )
    cores = inventory.cores // at_once
    processes = max(1, (inventory.memory // alive - footprint.host) // MEMORY_PER_PROCESS)
    choices, trials = [device], {}
    for trial in study.trials:
        experiment = trial.experiment
        sampler, why_sampler = _sampler(experiment, hooks.get(trial.id))
        runners, why_runners = _runners(experiment, cores, processes)
        envs, why_envs = _envs(experiment, sampler, runners)
        # PPO's runners are idle while it learns, so its learner may use their cores.
        threads = min(MAX_THREADS, cores if experiment.algorithm == "PPO" else cores - runners)
        learner_cpus = cores - runners
        if learner_nodes := _learner_nodes(inventory):
            # A learner's cores must all be on one node, whose other cores any trial may be using.
            max_gpus = max(node.cards for node in learner_nodes)
            learners_per_node = max_gpus * math.floor(1 / gpus) if gpus else at_once
            room = min(node.cores for node in learner_nodes) // min(at_once, learners_per_node)
            threads = learner_cpus = max(1, min(learner_cpus, room, MAX_THREADS))
        threads, why_threads = _threads(experiment, inventory, threads)
        period = search.every if is_pbt and not holds_population else None
        trials[trial.id] = TrialPlan(
            sampler, runners, envs, learner_cpus, threads, gpus, gpu_memory, period
        )
        choices += [
            Choice("sampler", sampler, why_sampler),
            Choice("env runners", str(runners), why_runners),
            Choice("envs per runner", str(envs), why_envs),
            Choice("learner threads", str(threads), why_threads),
        ]
    choices.append(Choice("trials at once", f"{at_once} of {len(trials)}", why_at_once))
    if holds_population:
        choices.append(Choice("PBT's episodes", "outlast a round", "every trial keeps its process"))
    elif is_pbt:
        choices.append(
            Choice("PBT's episodes", "end with a round", "trials take turns, in new processes")
        )
    store, why_store = object_store(inventory)
    if inventory.nodes:
        store, listed = 0, (f"{n.name}: {n.cores} CPUs, {n.cards} GPUs" for n in inventory.nodes)
        choices.append(Choice("cluster", f"{len(inventory.nodes)} nodes", "; ".join(listed)))
    else:
        choices.append(Choice("object store", f"{store / GIB:.1f} GiB", why_store))
    # PBT has all its trials waiting in Ray, which would start more of them on any spare cores.
    num_cpus = cores * alive if is_pbt and not inventory.nodes else inventory.cores
    unique = tuple(dict.fromkeys(choices))
    variables = visible_only(() if inventory.nodes else inventory.gpus)
    num_gpus = len(inventory.gpus)
    return Plan(num_cpus, num_gpus, store, at_once, trials, unique, variables, holds_population)


def room_for(plan: TrialPlan, inventory: Inventory) -> Footprint:
    """The most memory that a trial can have. The GPU's is 0 if the driver does not report it."""
    return Footprint(inventory.memory, plan.gpu_memory or _free_gpu_memory(inventory) or 0)


def _threads(experiment: Experiment, inventory: Inventory, free: int) -> tuple[int, str]:
    asked = experiment.resources.learner_threads
    most = max((node.cores for node in _learner_nodes(inventory)), default=inventory.cores)
    if asked != "auto" and asked > most:
        raise HardwareError(
            f"resources.learner_threads is {asked}, and the learner's machine has {most} cores.\n"
            f"  Fix: --set resources.learner_threads={most}, or auto."
        )
    if asked != "auto":
        return asked, "as set"
    if limit := inventory.thread_limit:
        return min(limit, most), f"OMP_NUM_THREADS is {limit}" + f", on {most} cores" * (
            limit > most
        )
    return free, f"cores free while it learns, up to {MAX_THREADS}"


def _learner_nodes(inventory: Inventory) -> list[Node]:
    """The nodes of a cluster that a learner can be on."""
    return [node for node in inventory.nodes if node.cores and (node.cards or not inventory.gpus)]


def _learner_capacity(inventory: Inventory, per_gpu: int) -> int:
    """How many learners the GPUs can hold."""
    nodes = inventory.nodes or [Node("", inventory.cores, len(inventory.gpus))]
    return sum(min(node.cores, per_gpu * node.cards) for node in nodes)


def _concurrency(study: Study, inventory: Inventory, footprint: Footprint) -> tuple[int, str]:
    resources = study.experiment.resources
    processes = 1 + (0 if resources.env_runners == "auto" else resources.env_runners)
    if inventory.nodes and not _learner_nodes(inventory):
        raise HardwareError(
            "No node of the cluster offers a CPU for the learner, beside a GPU if it has any.\n"
            "  Fix: add a worker, or start a node with --cpus 1 or more."
        )
    if processes > inventory.cores:
        raise HardwareError(
            f"resources.env_runners is {processes - 1}, which needs {processes} cores with the "
            f"learner's, and there are {inventory.cores}.\n"
            f"  Fix: --set resources.env_runners={inventory.cores - 1}, or auto."
        )
    limits = {
        "that is all of them": len(study.trials),
        f"a trial needs {processes} of the {inventory.cores} cores": inventory.cores // processes,
        "memory holds no more": inventory.memory
        // (processes * MEMORY_PER_PROCESS + footprint.host),
    }
    if resources.act_on == "gpu" and not inventory.gpus:
        raise HardwareError(
            f"resources.act_on is gpu, but {inventory.why_no_gpu}.\n"
            "  Fix: --set resources.act_on=auto"
        )
    share = resources.gpus_per_trial
    if share != "auto" and not inventory.gpus:
        raise HardwareError(
            f"resources.gpus_per_trial is {share:g}, but {inventory.why_no_gpu}.\n"
            "  Fix: --set resources.gpus_per_trial=auto"
        )
    if share != "auto" and share > 1:
        raise HardwareError(
            f"resources.gpus_per_trial is {share:g}, but a trial learns on one GPU at most. "
            f"There are {len(inventory.gpus)}, and several trials can use one each.\n"
            "  Fix: --set resources.gpus_per_trial=1"
        )
    if inventory.gpus:
        # The footprint is a low estimate.
        needed = max(GPU_MEMORY_PER_TRIAL, 2 * footprint.gpu + GPU_CONTEXT)
        by_memory = (_free_gpu_memory(inventory) or 0) // needed
        per_gpu = max(1, by_memory if share == "auto" else math.floor(1 / share))
        limits[f"a GPU holds {per_gpu}"] = per_gpu * len(inventory.gpus)
        limits["each learner needs a core beside its GPU"] = _learner_capacity(inventory, per_gpu)
    reason = min(limits, key=limits.__getitem__)
    return max(1, limits[reason]), reason


def _free_gpu_memory(inventory: Inventory) -> int | None:
    return min((gpu.free_memory or 0 for gpu in inventory.gpus), default=0) or None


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
    free, cap, reason = _free_gpu_memory(inventory), None, "it ran a test kernel"
    if share < 1 and free:
        cap = max(int(free * share) - GPU_CONTEXT, int(free * share) // 2)
        reason += f"; each trial may take {cap / GIB:.1f} GiB"
    return share, cap, Choice("learner", f"{share:g} GPU ({names})", reason)


def _sampler(experiment: Experiment, hook: str | None) -> tuple[Sampler, str]:
    need = next(iter(experiment.rllib.connectors()), hook)
    if experiment.sampler == "columnar" and need:
        raise ConfigError(f"sampler is columnar, but {need} needs RLlib's. Write: sampler: auto")
    if need or experiment.sampler == "rllib":
        for setting in _columnar_only(experiment):
            raise ConfigError(
                f"{setting} needs the columnar sampler, and {need or 'sampler: rllib'} bars it."
            )
    if experiment.sampler != "auto":
        return experiment.sampler, "as set"
    return ("rllib", f"{need} needs it") if need else ("columnar", "no setting needs RLlib's")


def _columnar_only(experiment: Experiment) -> list[str]:
    models = [experiment.settings_of(name).model for name in list(experiment.blocks) or [""]]
    used = {
        "env.source: external": experiment.env.is_external,
        "self_play": experiment.self_play,
        "A batched environment": experiment.env.batched is True,
        "model.critic: central": any(model.critic == "central" for model in models),
    }
    return [setting for setting, is_used in used.items() if is_used]


def _runners(experiment: Experiment, cores: int, processes: int) -> tuple[int, str]:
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
    limits = {
        f"the trial has {cores} cores, and the learner takes one": cores - 1,
        "memory holds no more": processes - 1,
        "more would cut trajectories short": batch
        // MIN_FRAGMENT_LENGTH
        // (1 if envs == "auto" else envs),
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


def size_text(size: int) -> str:
    return f"{size / GIB:,.1f} GiB" if size >= GIB else f"{math.ceil(size / 2**20)} MiB"
