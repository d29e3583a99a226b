"""Trains the games in configs/games, and prints the self-play table of docs/results.md.

Usage: games.py FOLDER [GAME...], after `scripts/setup torch benchmark`. Each run has one core, and
they go side by side. Runs that FOLDER already has are not repeated.
"""

import sys
from pathlib import Path

import exploitability
from learning import train_all, trial_of

import harness

CONFIGS = Path(__file__).resolve().parents[2] / "configs/games"
SEEDS = {"tictactoe": (0, 1, 2), "kuhn": (0, 1, 2), "leduc": (0, 1, 2), "connect_four": (0,)}
SCRIPTS = {
    "tictactoe": ("perfect_tictactoe", "loss_rate"),
    "connect_four": ("win_or_block", "win_rate"),
}
GAMES_ON_EACH_SIDE = 500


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
    trials = {run: trial_of(run) for run in runs}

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
    runs = {game: [folder / f"{game}-{seed}" for seed in SEEDS[game]] for game in games}
    train_all(
        {
            out: (CONFIGS / f"{game}.yaml", [f"seeds=[{seed}]"])
            for game, outs in runs.items()
            for seed, out in enumerate(outs)
        }
    )
    print("| Game | Sampling | Greedy | Deployed | Steps |\n" + "|---" * 5 + "|")
    for game, own in runs.items():
        print(f"| {' | '.join([game, *row(game, own)])} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
