"""The results of games, as text."""

from typing import Any

from rich.console import Console

from harness.cli.tables import score, show_conditions, show_table, show_warnings, span

_MAX_CYCLES_LISTED = 5


def show_matches(console: Console, results: dict[str, Any]) -> None:
    heading = "{trial}, iteration {iteration}: {episodes} games on each side".format(**results)
    show_conditions(console, heading, results)
    rows = []
    for match in results["matches"]:
        both = {"both": match} if len(match["sides"]) > 1 else {}
        for number, (side, figures) in enumerate((both | match["sides"]).items()):
            rates = (_rate(figures, outcome) for outcome in ("win", "draw", "loss"))
            returns = f"{score(figures['return_mean'])} ({span(figures['return_interval'])})"
            rows.append(["" if number else match["opponent"], side, *rates, returns])
    show_table(console, ("Opponent", "Playing as", "Won", "Drawn", "Lost", "Return"), rows)
    console.print("95% intervals are in brackets.")
    show_warnings(console, results["warnings"])
    if results["video"]:
        console.print(f"Video of the first game: {results['video']}", soft_wrap=True)


def show_tournament(console: Console, results: dict[str, Any]) -> None:
    show_conditions(console, f"Each pair: {results['episodes']} games on each side", results)
    ranked = list(enumerate(results["ratings"], 1))
    rows = [
        [
            str(rank),
            each["player"],
            str(each["iteration"] or ""),
            f"{each['rating']:z,.0f}",
            "{:z,.0f} to {:z,.0f}".format(*each["interval"]),
        ]
        for rank, each in ranked
    ]
    show_table(console, ("#", "Player", "Iteration", "Rating", "95% interval"), rows)
    console.print("\nEach row's points against each column, in percent. A draw counts half.")
    numbers = [str(rank) for rank, _ in ranked]
    rows = [
        [number, *("-" if share is None else f"{100 * share:.0f}" for share in shares)]
        for number, shares in zip(numbers, results["points"], strict=True)
    ]
    show_table(console, ("#", *numbers), rows)
    cycles = [
        f"{a} beats {b}, which beats {c}, which beats {a}. No rating can put these in order."
        for a, b, c in results["cycles"][:_MAX_CYCLES_LISTED]
    ]
    if more := len(results["cycles"]) - len(cycles):
        cycles.append(f"--json lists {more} more such cycles.")
    show_warnings(console, cycles + results["warnings"])


def _rate(figures: dict[str, Any], outcome: str) -> str:
    low, high = (100 * each for each in figures[f"{outcome}_interval"])
    return f"{figures[f'{outcome}_rate']:.0%} ({low:.0f}-{high:.0f})"
