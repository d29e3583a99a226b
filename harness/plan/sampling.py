"""Plans how a trial samples: its sampler, its runners, their environments, and how far ahead."""

import math
from dataclasses import dataclass
from typing import Literal

from harness.config import Experiment
from harness.errors import ConfigError
from harness.plan.timing import Workload, run_seconds
from harness.wording import plural

Sampler = Literal["columnar", "rllib"]

FRAGMENT_LENGTH, MIN_FRAGMENT_LENGTH = 100, 8
"""The steps of one copy in an iteration: what is ample, and the fewest that the plan chooses.
Shorter fragments rely more on the critic."""
STEPS_OF_A_RUNNER = 32
"""A preset's batch grows until each runner has so many."""
MAX_ENVS, MAX_ENVS_IN_SELF_PLAY = 8, 32
"""In self-play the games are divided among several networks, each of which needs a batch."""
MAX_COPIES_WITH_SHORT_FRAGMENTS, MAX_ITERATIONS_OF_AN_EPISODE = 16, 16
"""The more copies share a batch, the longer their episodes take to end and be reported."""
A_LITTLE_AHEAD = 0.25
"""It covers uneven steps and a short update, and costs no learning that we can measure."""
_WORTH_A_WHOLE_BATCH, _WORTH_RUNNERS = 1.25, 1.1
"""How many times as fast an iteration must become. A batch that is all an update old teaches about
a tenth less."""
_SMALL_SHARE = 0.02
"""Once forward passes take so little of a step, fragments are not cut for more copies."""
COPIES_CLASH = "copies of the environment disturb each other"
_START_SECONDS = 0.5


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


def evaluates(experiment: Experiment) -> bool:
    """Whether episodes are played beside training's: to evaluate, or to confirm a threshold."""
    stop = experiment.stop
    confirms = experiment.curriculum or stop.score is not None or stop.return_ is not None
    return bool(experiment.evaluation.every or confirms)


def shortest_fragment(experiment: Experiment, episode_steps: int | None) -> int:
    """What a copy must get for a runner to be given another."""
    trainings = (experiment.settings_of(name).training for name in [*experiment.blocks, None])
    decay = max(math.prod(each.longest_discount(experiment.algorithm)) for each in trainings)
    if episode_steps is None or decay >= 1:
        return FRAGMENT_LENGTH
    # By then an advantage has nine tenths of its weight.
    steps = max(2.2 / (1 - decay), episode_steps / MAX_ITERATIONS_OF_AN_EPISODE)
    return min(FRAGMENT_LENGTH, max(MIN_FRAGMENT_LENGTH, math.ceil(steps)))


@dataclass(frozen=True)
class SamplingPlanner:
    """Each choice comes with its reason."""

    experiment: Experiment
    workload: Workload
    sampler: Sampler
    cores: int
    threads: int | None
    """The learner's, or None if it has a GPU."""
    takes_turns: bool = False
    """Whether PBT ends the trial's processes at each round."""
    is_alone: bool = False
    """Whether a second copy of the environment would disturb the first, from any process."""

    def runners(self, limits: dict[str, int]) -> tuple[int, str]:
        """`limits` has the most that something else allows, by reason."""
        experiment = self.experiment
        asked, batch = experiment.resources.env_runners, experiment.batch_size
        if experiment.env.is_external:
            return 0, "the clients are the runners"
        if asked != "auto":
            if asked > batch:
                raise ConfigError(
                    f"resources.env_runners is {asked}, more than the batch's {batch} steps."
                )
            return asked, "as set"
        envs = experiment.resources.envs_per_runner
        limits = {f"the trial has {plural(self.cores, 'core')}": self.cores} | limits
        limits[f"the batch has only {batch} steps"] = batch // (1 if envs == "auto" else envs)
        worth_having = self.workload.runners_worth_having(batch, STEPS_OF_A_RUNNER)
        limits["more would each have too little to do"] = worth_having
        reason = min(limits, key=limits.__getitem__)
        count, need = limits[reason], self._need_for_a_runner()
        if self.is_alone:
            count, reason, need = 0, COPIES_CLASH, None if evaluates(experiment) else need
        elif experiment.env.batched is True:
            count, reason = 0, "the environment is batched, so one process has all of its worlds"
        elif count and (why := self._why_one_process(count)):
            count, reason = 0, why if count > 1 else reason
        elif count == self.cores > 3 and not self.threads and self.ahead(count)[0] == 1:
            count, reason = count - 1, f"{reason}, and the learner needs one to feed the GPU"
        return (1, need) if need and not count else (count, reason)

    def envs(self, runners: int) -> tuple[int, str]:
        experiment, sampler = self.experiment, self.sampler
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

        if asked != "auto":
            if (count := largest_up_to(asked)) != asked:
                raise ConfigError(
                    f"resources.envs_per_runner is {asked}, but {rule}. Write {count}, or auto."
                )
            return asked, "as set"
        wanted = steps // FRAGMENT_LENGTH
        if runners and sampler == "columnar":
            shortest = shortest_fragment(experiment, self.workload.episode_steps)
            fitting_short = min(steps // shortest, MAX_COPIES_WITH_SHORT_FRAGMENTS // runners)
            useful = self.workload.passes / (_SMALL_SHARE * self.workload.step)
            wanted = max(wanted, min(fitting_short, 1 << round(math.log2(max(1, useful)))))
        most = MAX_ENVS_IN_SELF_PLAY if experiment.self_play else MAX_ENVS
        count = largest_up_to(max(1, min(most, wanted)))
        fragment = f"each takes {plural(steps // count, 'step')} an iteration"
        return count, f"they share each forward pass, and {fragment}" if count > 1 else fragment

    def ahead(self, runners: int) -> tuple[float, str]:
        experiment, resources = self.experiment, self.experiment.resources
        if resources.sample_ahead != "auto":
            return resources.sample_ahead if runners else 0, "as set"
        if not runners:
            return 0, "one process samples and learns"
        if experiment.algorithm == "APPO":
            return 1, "APPO's runners sample while it learns"
        obstacles = {
            "preset rllib keeps PPO on-policy": experiment.preset == "rllib",
            "callbacks and connectors expect iterations to follow each other": (
                self.sampler == "rllib" or experiment.rllib.callbacks.callbacks_class
            ),
            "PBT's trials take turns": self.takes_turns,
        }
        if obstacle := next(filter(obstacles.get, obstacles), None):
            return 0, obstacle
        # With both counts set, a result must not depend on the machine.
        may_measure = "auto" in (resources.env_runners, resources.envs_per_runner)
        little, whole = (self.seconds(runners, share) for share in (A_LITTLE_AHEAD, 1))
        if may_measure and little > _WORTH_A_WHOLE_BATCH * whole:
            return 1, "the runners sample the next batch while the learner learns"
        return A_LITTLE_AHEAD, "the runners begin the next batch while the learner learns"

    def seconds(self, runners: int, ahead: float) -> float:
        """Of an iteration."""
        batch, (envs, _) = self.experiment.batch_size, self.envs(runners)
        return self.workload.iteration(batch, runners, envs, ahead, self.cores, self.threads)

    def _why_one_process(self, runners: int) -> str | None:
        try:
            apart = self.seconds(runners, self.ahead(runners)[0])
        except ConfigError:  # The copies that are set do not fit so many runners.
            return "resources.envs_per_runner fits only one process"
        if (alone := self.seconds(0, 0)) < _WORTH_RUNNERS * apart:
            return "one process is as fast"
        total = run_seconds(self.experiment, alone) or math.inf
        is_short = total * (1 - apart / alone) < _START_SECONDS
        return "the run is too short to gain by more processes" if is_short else None

    def _need_for_a_runner(self) -> str | None:
        experiment = self.experiment
        needs = {
            "sample_timeout_s can only stop a runner in a process of its own": (
                experiment.rllib.env_runners.sample_timeout_s
            ),
            "env.one_per_process leaves the learner's process to evaluation": (
                experiment.env.one_per_process and evaluates(experiment)
            ),
            "resources.sample_ahead needs one": experiment.resources.sample_ahead
            not in ("auto", 0),
        }
        return next(filter(needs.get, needs), None)
