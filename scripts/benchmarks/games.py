"""Trains the games in configs/games, and prints the self-play table of docs/results.md.

Usage: games.py FOLDER [GAME...], after `scripts/setup torch benchmark`. Each run has one core, and
they go side by side. Runs that FOLDER already has are not repeated.
"""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import Queue

import exploitability

import harness

CONFIGS = Path(__file__).resolve().parents[2] / "configs/games"
SEEDS = {"tictactoe": (0, 1, 2), "kuhn": (0, 1, 2), "leduc": (0, 1, 2), "connect_four": (0,)}
PRESETS = ("selfplay", "standard")
SCRIPTS = {
    "tictactoe": ("perfect_tictactoe", "loss_rate"),
    "connect_four": ("win_or_block", "win_rate"),
}
GAMES_ON_EACH_SIDE = 500


def train_all(runs: dict[Path, tuple[str, str, int]]) -> None:
    free: Queue[int] = Queue()
    for core in os.sched_getaffinity(0):
        free.put(core)

    def train(out: Path) -> None:
        (game, preset, seed), core = runs[out], free.get()
        command = ["taskset", "-c", str(core), sys.executable, "-m", "harness", "train"]
        command += [str(CONFIGS / f"{game}.yaml"), f"--out={out}"]
        command += [f"--set=preset={preset}", f"--set=seeds=[{seed}]"]
        with out.with_suffix(".log").open("w") as log:
            subprocess.run(command, stdout=log, stderr=log, check=False)
        free.put(core)

    with ThreadPoolExecutor(free.qsize()) as pool:
        list(pool.map(train, [out for out in runs if not out.exists()]))


def measure(game: str, checkpoint: Path, *, explore: bool) -> str:
    if game not in SCRIPTS:
        return f"{exploitability.of(str(checkpoint)):.3f}"
    script, key = SCRIPTS[game]
    scores = harness.evaluate(
        checkpoint,
        against=f"{CONFIGS}/bots.py:{script}",
        episodes=GAMES_ON_EACH_SIDE,
        explore=explore,
    )
    return f"{scores['matches'][0][key]:.1%}"


def row(game: str, runs: list[Path]) -> list[str]:
    trials = {run: json.loads((run / "summary.json").read_text())["trials"][0] for run in runs}
    for run in (run for run, trial in trials.items() if trial["status"] != "finished"):
        sys.exit(f"{run} did not finish: see {run}.log. Delete the folder to train it again.")

    def each_seed(*, explore: bool) -> str:
        return ", ".join(
            measure(game, r / t["best_checkpoint"], explore=explore) for r, t in trials.items()
        )

    return [
        each_seed(explore=True),
        each_seed(explore=False) if game in SCRIPTS else "",
        ", ".join("sampling" if t["final"]["explore"] else "greedy" for t in trials.values()),
        f"{trials[runs[0]]['env_steps']:,}",
    ]


def main(arguments: list[str]) -> None:
    if not arguments or not set(arguments[1:]) <= SEEDS.keys():
        sys.exit(f"{__doc__}\nThe games are: {', '.join(SEEDS)}.")
    folder, games = Path(arguments[0]).resolve(), arguments[1:] or list(SEEDS)
    folder.mkdir(parents=True, exist_ok=True)
    runs = {
        folder / f"{game}-{preset}-{seed}": (game, preset, seed)
        for preset in PRESETS
        for game in games
        for seed in SEEDS[game]
    }
    train_all(runs)
    print("| Game | Preset | Sampling | Greedy | Deployed | Steps |\n" + "|---" * 6 + "|")
    for game in games:
        for preset in PRESETS:
            own = [out for out, run in runs.items() if run[:2] == (game, preset)]
            print(f"| {' | '.join([game, preset, *row(game, own)])} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
