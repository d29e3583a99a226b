"""Plans a study's processes, GPUs and memory for a machine, with a reason for each choice.

Planning is a pure function: it reads nothing but its arguments.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple, NoReturn

from harness.config import Experiment, Study
from harness.errors import HardwareError
from harness.hardware import Inventory, Node
from harness.hardware.inventory import visible_only
from harness.hardware.selection import GIB, GPU_MEMORY_PER_TRIAL
from harness.plan.sampling import COPIES_CLASH, Sampler, SamplingPlanner, choose_sampler
from harness.plan.timing import Workload, run_seconds, study_seconds
from harness.wording import plural

MEMORY_PER_PROCESS = GIB
"""About what a process needs once it has imported RLlib and a framework."""
MEMORY_PER_LIGHT_RUNNER = 384 << 20
"""One that imports neither has about 150 MiB at its start."""
GPU_CONTEXT = GIB // 2
"""What CUDA takes for each process, outside the framework's own limit."""
MIN_OBJECT_STORE, MAX_OBJECT_STORE = 128 << 20, 8 * GIB
MAX_THREADS = 8
RUNNERS = "env runners"
_WORTH_WAITING = 1.15
"""How many times as fast a study must become, for more of its trials to wait for others."""
_SLIVER = 0.001
"""The CPU that Ray reserves for a learner whose runners have all the cores. They lack as much."""


class Footprint(NamedTuple):
    """The bytes that a trial's batch, networks and environments take."""

    host: int = 0
    gpu: int = 0
    runner: int = 0
    """What each further runner would add to `host`."""
    process: int = MEMORY_PER_PROCESS
    """What a runner's process takes besides."""
    is_alone: bool = False
    """Whether it also takes a port or a file that another trial would need."""


@dataclass(frozen=True)
class TrialPlan:
    sampler: Sampler = "columnar"
    env_runners: int = 0
    envs_per_runner: int = 1
    learner_cpus: int = 1
    """The cores that are the learner's alone. With none, it shares the runners'."""
    learner_threads: int = 1
    gpus: float = 0
    gpu_memory: int | None = None
    """The most bytes that the learner may take, when it shares a GPU."""
    finish_episodes_every: int | None = None
    """Under PBT: the iterations after which a trial ends its episodes and frees its process."""
    sample_ahead: float = 0
    """The share of the next batch that the runners sample while the learner learns."""
    iteration_seconds: float = field(default=0, compare=False)
    """A prediction."""

    @property
    def runner_cpus(self) -> float:
        return 1.0 if self.learner_cpus else 1 - _SLIVER

    def bundles(self) -> list[dict[str, float]]:
        """What to reserve from Ray: the learner's resources, then each runner's."""
        gpus = {"GPU": self.gpus} if self.gpus else {}
        learner = {"CPU": float(self.learner_cpus or _SLIVER)} | gpus
        return [learner, *({"CPU": self.runner_cpus} for _ in range(self.env_runners))]

    def shares(self, batch: int) -> list[int]:
        """Each remote runner's steps, which add up to the batch exactly."""
        unit = self.envs_per_runner if self.sampler == "rllib" else 1
        each, extra = divmod(batch // unit, self.env_runners)
        return [unit * (each + (runner < extra)) for runner in range(self.env_runners)]

    def fits(self, nodes: Sequence[Node]) -> bool:
        """Whether Ray could place the trial on those nodes, if they were idle."""
        needed = max(1, self.learner_cpus)
        has_host = any(n.cores >= needed and n.cards >= self.gpus for n in nodes)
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
        if runners != "auto" and runners > cores:
            problem = f"{runners}, but each needs a core, and there are {cores}"
            refuse("env_runners", problem, f"{cores}, or auto.")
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
    workloads: Mapping[str, Workload] = {},
) -> Plan:
    """`hooks` maps a trial's id to a user callback that needs RLlib's sampler, if it has one.
    `footprint` is the memory that the largest trial needs with no runner, and `workloads` has what
    each trial's work costs."""
    check_request(study, inventory)
    most, reason = _concurrency(study, inventory, footprint)
    plan_with = partial(_plan_with, study, inventory, hooks, footprint, workloads)
    plan = plan_with(most, reason)
    for at_once in _fewer_at_once(study, inventory, most):
        other = plan_with(at_once, "with more cores for each, all will end sooner")
        if _seconds(study, plan) > _WORTH_WAITING * _seconds(study, other):
            plan = other
    return plan


def _plan_with(
    study: Study,
    inventory: Inventory,
    hooks: Mapping[str, str],
    footprint: Footprint,
    workloads: Mapping[str, Workload],
    at_once: int,
    why_at_once: str,
) -> Plan:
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
    limits = {
        "memory holds no more": max(0, spare_memory // (footprint.process + footprint.runner))
    }
    if study.experiment.resources.act_on == "gpu":
        limits["no more can act on the GPU"] = runners_on_gpu(inventory, gpus)
    learner_room = cores
    if nodes := _learner_nodes(inventory):
        # A learner's cores must all be on one node, whose other cores any trial may be using.
        per_node = max(node.cards for node in nodes) * math.floor(1 / gpus) if gpus else at_once
        room = min(node.cores for node in nodes) // min(at_once, per_node)
        learner_room = max(1, min(cores, room, MAX_THREADS))

    def plan_trial(experiment: Experiment, id: str) -> tuple[TrialPlan, list[Choice]]:
        sampler, why_sampler = choose_sampler(experiment, hooks.get(id))
        threads, why_threads = _threads(experiment, inventory, learner_room)
        workload = workloads.get(id, Workload())
        planner = SamplingPlanner(
            experiment,
            workload,
            sampler,
            cores,
            None if gpus else threads,
            bool(period),
            footprint.is_alone,
        )
        runners, why_runners = planner.runners(limits)
        (envs, why_envs), (ahead, why_ahead) = planner.envs(runners), planner.ahead(runners)
        cpus, seconds = min(cores - runners, learner_room), planner.seconds(runners, ahead)
        plan = TrialPlan(
            sampler, runners, envs, cpus, threads, gpus, gpu_memory, period, ahead, seconds
        )
        return plan, [
            Choice("sampler", sampler, why_sampler),
            Choice(RUNNERS, str(runners), why_runners),
            Choice("envs per runner", str(envs), why_envs),
            *([Choice("sample ahead", f"{ahead:.0%} of a batch", why_ahead)] if runners else []),
            Choice("learner threads", str(threads), why_threads),
        ]

    choices, trials = [device], {}
    for trial in study.trials:
        trials[trial.id], reasons = plan_trial(trial.experiment, trial.id)
        choices += reasons
    for extreme in study.extremes:  # A search may reach it, so it must have a plan too.
        plan_trial(extreme, "")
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


def runners_on_gpu(inventory: Inventory, share: float) -> int:
    """How many can act on the learner's GPU. Each that starts CUDA takes memory on both sides."""
    if inventory.nodes or share < 1:
        return 0
    by_gpu = inventory.free_gpu_memory // 2 // (GPU_CONTEXT + GIB // 4)
    return max(0, min(by_gpu, inventory.memory // (2 * MEMORY_PER_PROCESS) - 1))


def _threads(experiment: Experiment, inventory: Inventory, free: int) -> tuple[int, str]:
    if (asked := experiment.resources.learner_threads) != "auto":
        return asked, "as set"
    if limit := inventory.thread_limit:
        most = _most_threads(inventory)
        return min(limit, most), f"OMP_NUM_THREADS is {limit}, on {plural(most, 'core')}"
    return min(free, MAX_THREADS), f"the trial's cores, up to {MAX_THREADS}"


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
    cores, share = max(1, runners), resources.gpus_per_trial
    memory = MEMORY_PER_PROCESS + footprint.host + runners * (footprint.process + footprint.runner)
    limits = {
        "that is all of them": len(study.trials),
        f"a trial needs {cores} of the {inventory.cores} cores": inventory.cores // cores,
        "memory holds no more": inventory.memory // memory,
    }
    if footprint.is_alone:
        limits[COPIES_CLASH] = 1
    if inventory.gpus:
        # The footprint is a low estimate.
        needed = max(GPU_MEMORY_PER_TRIAL, 2 * footprint.gpu + GPU_CONTEXT)
        by_memory = inventory.free_gpu_memory // needed
        per_gpu = max(1, by_memory if share == "auto" else math.floor(1 / share))
        limits[f"a GPU holds {per_gpu}"] = per_gpu * len(inventory.gpus)
        limits["each learner needs a core beside its GPU"] = _learner_capacity(inventory, per_gpu)
    reason = min(limits, key=limits.__getitem__)
    return max(1, limits[reason]), reason


def _fewer_at_once(study: Study, inventory: Inventory, most: int) -> Iterator[int]:
    """The counts that would leave fewer cores idle, if the trials need not see each other."""
    count, cores, experiment = len(study.trials), inventory.cores, study.experiment

    def used(at_once: int) -> float:
        return count * (cores // at_once) / (math.ceil(count / at_once) * cores)

    is_free = not (experiment.search.scheduler or study.extremes or inventory.nodes)
    if (
        is_free
        and experiment.resources.env_runners == experiment.resources.gpus_per_trial == "auto"
    ):
        yield from (n for n in range(most - 1, 0, -1) if used(n) > _WORTH_WAITING * used(most))


def _seconds(study: Study, plan: Plan) -> float:
    """For all the trials. If only a score ends them, for a usual number of iterations."""
    iterations = [(t.experiment, plan.trials[t.id].iteration_seconds) for t in study.trials]
    each = [run_seconds(experiment, own) or 100 * own for experiment, own in iterations]
    return study_seconds(each, plan.concurrent_trials)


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
