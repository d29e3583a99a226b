"""Runs harness and its baselines in turn on each workload, and prints agent steps trained a second.

First run `scripts/setup tensorflow`, `scripts/setup torch benchmark` and `scripts/setup peers`.

On `slow_sim` and `relay`, harness has its default preset and plan. The peers get the batch, epochs,
minibatches and layers that `harness check` gives. Each has a worker for each core, which on two
cores is faster than none or four. The peers have no lists, masks, changing agents or second policy,
so they get relay from seats.py: fixed seats, flat padded observations and one dense policy. That is
less work than harness's attention. They also do not normalise observations or values.
"""

import argparse
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from seats import Copies
from timing import CORES, FRAMEWORKS, HERE, PEERS, ROOT, Lines, Measured, is_timed, measure, parse

import harness
from harness import config
from harness.config import presets

SWARM = HERE / "swarm.yaml"
LSTM = ["model.rnn=lstm", "model.lstm_cell_size=64", "model.vf_share_layers=true"]
APPO = [
    "algorithm=APPO",
    "resources.env_runners=1",
    "training={lr: 3e-3, gamma: 0.5, train_batch_size: 800}",
]
AIRNET = [
    "env={source: airnet, args: {aircraft: 90, stations: 10, face: dicts}}",
    "training.train_batch_size=100",
    "resources.envs_per_runner=2",
]
CARTPOLE = ROOT / "configs/reference/cartpole_ppo.yaml"
SHARED = ["policies=shared", "training.minibatch_size=6400"]
EVERY_EPOCH = ["training.target_kl=null"]
"""Otherwise harness might skip epochs that the peers take."""
MULTIPROCESS = ("sample-factory", "sb3")
ONE_POLICY = "one shared policy"
"""As a baseline: harness itself, on the workload `shared`."""
WORKLOADS = {
    "slow_sim": (HERE / "slow_sim.yaml", EVERY_EPOCH, MULTIPROCESS, FRAMEWORKS),
    "relay": (HERE / "relay.yaml", EVERY_EPOCH, MULTIPROCESS, FRAMEWORKS),
    "shared": (SWARM, SHARED, (*PEERS, "sb3"), FRAMEWORKS),
    # Sample Factory's minibatches are whole trajectories, and these have 100 rows.
    "shared-128": (SWARM, [*SHARED, "training.minibatch_size=128"], ("rl-games",), FRAMEWORKS),
    "shared-lstm": (SWARM, SHARED + LSTM, PEERS, FRAMEWORKS),
    # Each of the 32 policies takes as many gradient steps as the shared one.
    "per-agent": (
        SWARM,
        ["policies=per_agent", "training.minibatch_size=200"],
        (ONE_POLICY,),
        FRAMEWORKS,
    ),
    "swarm": (SWARM, [], ("rllib",), FRAMEWORKS),
    "appo": (SWARM, APPO, ("rllib",), FRAMEWORKS),
    "lstm": (SWARM, LSTM, ("rllib",), FRAMEWORKS),
    "appo-lstm": (SWARM, APPO + LSTM, ("rllib",), FRAMEWORKS),
    "airnet": (SWARM, AIRNET, ("rllib",), ("tensorflow",)),
    "cartpole": (
        CARTPOLE,
        ["resources={env_runners: 0, envs_per_runner: 16}"],
        ("rllib",),
        FRAMEWORKS,
    ),
    "swarm-320": (SWARM, ["env.args.agents=320"], (), FRAMEWORKS),
    "churn": (
        SWARM,
        [*AIRNET, "env.args.max_steps=5", "training.train_batch_size=10"],
        (),
        FRAMEWORKS,
    ),
}
PLANNED = ("shared", "shared-128", "shared-lstm")
"""Here harness runs with no `resources`, and the peers keep the file's copies."""
FINISH_LINES: dict[str, Callable[[Lines], bool]] = {
    "cartpole": lambda lines: bool(lines) and (lines[-1]["return"] or 0) >= 900,
    "churn": lambda lines: len(lines) >= 500,
}
HORIZON = 16
"""The steps of each of a peer's copies in a batch. More copies make acting cheaper, but with fewer
steps most of a return is the critic's guess."""


class Turn(NamedTuple):
    baseline: str
    """Empty for harness."""
    framework: str = ""
    """Empty for a peer, which knows only one."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=1, help="turns for each; round n has seed n")
    parser.add_argument("--gpu", action="store_true", help="every contender learns on the GPU")
    arguments, names, extra = parse(parser, WORKLOADS)
    if arguments.rounds < 1:
        parser.error("--rounds must be 1 or more")
    extra.append(f"resources.gpu={'required' if arguments.gpu else 'none'}")
    print("| Workload | Framework | Baseline | harness | Theirs | Ratio | MiB | Start, s |")
    print("|---" * 8 + "|", flush=True)
    for name in names or WORKLOADS:
        for row in compare(name, extra, arguments.rounds, arguments.seconds):
            print(f"| {' | '.join(row)} |", flush=True)


def compare(name: str, extra: list[str], rounds: int, seconds: float) -> Iterator[list[str]]:
    """A baseline that knows only one framework is run once a round, beside both of ours."""
    turns = dict(turns_of(name, extra))
    is_done = FINISH_LINES.get(name, is_timed(seconds))
    runs: dict[Turn, list[Measured]] = {turn: [] for turn in turns}
    for seed in range(rounds):
        for turn, workload in turns.items():
            contender = "harness" if turn.baseline in ("", ONE_POLICY) else turn.baseline
            if contender == "harness":
                seeded = workload | {"overrides": [f"seeds=[{seed}]", *workload["overrides"]]}
            else:
                seeded = {"seeds": [seed]} | workload
            label = ", ".join(filter(None, (name, turn.baseline or "harness", turn.framework)))
            runs[turn].append(measure(label, contender, seeded, is_done, name == "churn"))
    for ours in (turn for turn in turns if not turn.baseline):
        if not (baselines := WORKLOADS[name][2]):
            yield [name, ours.framework, "", *cells(name, [runs[ours]])]
        for baseline in baselines:
            theirs = runs.get(Turn(baseline)) or runs[Turn(baseline, ours.framework)]
            yield [name, ours.framework, baseline, *cells(name, [runs[ours], theirs])]


def turns_of(name: str, extra: list[str]) -> Iterator[tuple[Turn, dict[str, Any]]]:
    path, own, baselines, frameworks = WORKLOADS[name]
    fitted = None
    for framework in frameworks:
        overrides = [f"framework={framework}", *own, *extra]
        settings = settings_of(path, overrides)
        if settings["framework"] != framework:
            continue
        ours = {"file": str(path), "framework": framework, "resources": settings["resources"]}
        unset = ["resources={}"] if name in PLANNED else []
        yield Turn("", framework), ours | {"overrides": [*unset, *overrides]}
        for baseline in baselines:
            if baseline == ONE_POLICY:
                yield (
                    Turn(baseline, framework),
                    ours | {"overrides": [*SHARED, *extra, f"framework={framework}"]},
                )
            elif baseline == "rllib":
                yield Turn(baseline, framework), settings
            elif baselines is MULTIPROCESS:
                fitted = fitted or fitted_by_harness(path, overrides)
                yield Turn(baseline), spread_over(settings | fitted | {"workers": CORES})
            else:
                yield Turn(baseline), settings | {"workers": 0}


def fitted_by_harness(path: Path, overrides: list[str]) -> dict[str, Any]:
    """The preset's model and training, as `harness check` fits them to the environment."""
    # This environment may lack the other framework, and the preset is the same for both.
    overrides = [*overrides, f"framework={config.settings.installed_framework()}"]
    checked = harness.check(path, overrides=overrides)
    training = checked["training"] | {"lambda": checked["training"]["lambda_"]}
    steps = max(each["gradient_steps"] for each in checked["cost"]["policies"].values())
    training["num_minibatches"] = steps // training["num_epochs"]
    model = config.load(path, overrides).experiment.model
    return {"training": training, "model": model.model_dump(mode="json")}


def spread_over(workload: dict[str, Any]) -> dict[str, Any]:
    """With copies for each of the peer's workers, and the nearest batch that they share evenly."""
    training, workers = workload["training"], workload["workers"]
    batch, minibatches = training["train_batch_size"], training["num_minibatches"]
    seats = Copies(workload["env"], 1).seats
    copies = max(1, batch // (HORIZON * workers))
    # Sample Factory's minibatches are whole trajectories.
    while workers * copies * seats % minibatches:
        copies += 1
    batch = workers * copies * max(1, round(batch / (workers * copies)))
    sizes = {"train_batch_size": batch, "minibatch_size": batch * seats // minibatches}
    resources = workload["resources"] | {"envs_per_runner": copies}
    return workload | {"training": training | sizes, "resources": resources}


def settings_of(path: Path, overrides: list[str]) -> dict[str, Any]:
    """Only what is written. Each contender takes RLlib's defaults for the rest."""
    document = config.load(path, overrides).document
    written = document.without(k for k in document.origins if presets.is_from_preset(document, k))
    experiment = config.Experiment.model_validate(written.data)
    return {"algorithm": "PPO"} | experiment.model_dump(
        mode="json", by_alias=True, exclude_unset=True
    )


def cells(name: str, contenders: list[list[Measured]]) -> list[str]:
    """Medians over the rounds. With several, each round's ratio follows the median one."""

    def medians(figure: Callable[[Measured], float]) -> list[str]:
        return [f"{statistics.median(map(figure, runs)):,.0f}" for runs in contenders]

    pairs = zip(contenders[0], contenders[-1], strict=True)
    if name == "cartpole":
        times = zip(medians(lambda r: r.seconds), medians(lambda r: len(r.lines)), strict=True)
        figures = [f"{seconds} s, {count} iterations" for seconds, count in times]
        ratios = [theirs.seconds / ours.seconds for ours, theirs in pairs]
    else:
        figures = medians(lambda run: run.rate())
        ratios = [ours.rate() / theirs.rate() for ours, theirs in pairs]
    ratio = f"{statistics.median(ratios):.2f}"
    if len(ratios) > 1:
        ratio += f" ({', '.join(f'{each:.1f}' for each in ratios)})"
    memories = medians(lambda run: run.memory)
    if name == "churn":
        memories = [
            f"{contenders[0][0].lines[n - 1]['memory']:,.0f} at {n}" for n in (100, 300, 500)
        ]
    compared = [figures[1], ratio] if len(contenders) > 1 else ["", ""]
    starts = [f"{statistics.median(r.lines[0]['time'] for r in runs):.1f}" for runs in contenders]
    return [figures[0], *compared, ", ".join(memories), ", ".join(starts)]


if __name__ == "__main__":
    main()
