"""The results of `evaluate`, `tournament` and `report` as text, made from their JSON documents."""

from itertools import islice
from pathlib import Path
from typing import Any

from rich.console import Console

from harness.cli.tables import sentence
from harness.cli.text import printable, show_table, show_warnings
from harness.wording import as_text, number, span

Document = dict[str, Any]
_MAX_INFOS_LISTED, _MAX_CYCLES_LISTED = 6, 5
_MANNERS = {True: "sampling actions", False: "acting greedily", None: "each acting in its own way"}
_RETURN = "Return (95% interval)"
_CHECKPOINT = "{trial}, iteration {iteration}: {episodes}"


def show_evaluation(console: Console, scores: Document) -> None:
    _show_conditions(console, f"{_CHECKPOINT} episodes", scores)
    # In self-play the baselines have met the fixed opponents, and not played these episodes.
    baselines = {
        f"Baseline {n}": each for n, each in scores["baselines"].items() if each["policies"]
    }
    players = {"Trained": scores, "Random": scores["random"], **baselines}.items()
    rows = [{_RETURN: "All agents"} | {who: _return(s) for who, s in players}]
    for name in scores["policies"] if len(scores["policies"]) > 1 else ():
        rows.append({_RETURN: name} | {who: _return(s["policies"][name]) for who, s in players})
    for key in scores["info"]:
        rows.append({_RETURN: f"info/{key}"} | {w: number(s["info"].get(key)) for w, s in players})
    show_table(console, rows)
    subject = f"By {scores['score_metric']}, the policy" if scores["score_metric"] else "The policy"
    for name, each in scores["baselines"].items():
        if each["difference"] is not None:
            own = subject if each["policies"] else "Against the fixed opponents, the policy"
            text = sentence(own, name, each["difference"], _limits(each), each["verdict"])
            console.print(text, style="bold")


def show_grid(console: Console, results: Document) -> None:
    variants = results["variants"]
    first, *others = (variant["changed_args"] for variant in variants)
    common = {k: v for k, v in first.items() if all((k, v) in each.items() for each in others)}
    manners = {variant["explore"] for variant in variants}
    shared = {"explore": manners.pop() if len(manners) == 1 else None, "changed_args": common}
    _show_conditions(console, f"{_CHECKPOINT} episodes of each variant", results | shared)
    infos, rows = list(dict.fromkeys(key for variant in variants for key in variant["info"])), []
    for variant in variants:
        for name, each in {"": variant, **variant["baselines"]}.items():
            row = {path: as_text(value) for path, value in variant["values"].items()}
            row["Player"] = f"baseline {name}" if name else "policy" if each["baselines"] else ""
            row["Return"] = number(each["return_mean"])
            row["95% interval"] = span(each["return_interval"])
            row["Random"] = "" if name else number(variant["random"]["return_mean"])
            row["Length"] = number(each["episode_len_mean"])
            row |= {f"info/{k}": number(each["info"].get(k)) for k in infos[:_MAX_INFOS_LISTED]}
            if name:
                row["The policy is"] = each["verdict"]
                row["Difference"] = f"{number(each['difference'])} ({span(_limits(each))})"
            rows.append(row)
    show_table(console, rows)
    if more := infos[_MAX_INFOS_LISTED:]:
        console.print(f"--csv and --json have {len(more)} more from the infos.")


def show_matches(console: Console, results: Document) -> None:
    _show_conditions(console, f"{_CHECKPOINT} games on each side", results)
    rows = []
    for match in results["matches"]:
        both = {"both": match} if len(match["sides"]) > 1 else {}
        for at, (side, figures) in enumerate((both | match["sides"]).items()):
            row = {"Opponent": "" if at else match["opponent"], "Playing as": side}
            for title, outcome in (("Won", "win"), ("Drawn", "draw"), ("Lost", "loss")):
                low, high = (100 * each for each in figures[f"{outcome}_interval"])
                row[title] = f"{figures[f'{outcome}_rate']:.0%} ({low:.0f}-{high:.0f})"
            rows.append(row | {"Return": _return(figures)})
    show_table(console, rows)
    console.print("95% intervals are in brackets.")


def show_tournament(console: Console, results: Document) -> None:
    _show_conditions(console, "Each pair: {episodes} games on each side", results)
    rows, points = [], []
    for rank, (each, shares) in enumerate(
        zip(results["ratings"], results["points"], strict=True), 1
    ):
        row = {"#": str(rank), "Player": each["player"], "Iteration": str(each["iteration"] or "")}
        interval = "{:z,.0f} to {:z,.0f}".format(*each["interval"])
        rows.append(row | {"Rating": f"{each['rating']:z,.0f}", "95% interval": interval})
        cells = ("-" if share is None else f"{100 * share:.0f}" for share in shares)
        points.append({"#": str(rank)} | {str(at): cell for at, cell in enumerate(cells, 1)})
    show_table(console, rows)
    console.print("\nEach row's points against each column, in percent. A draw counts half.")
    show_table(console, points)
    cycles = [
        f"{a} beats {b}, which beats {c}, which beats {a}. No rating can put these in order."
        for a, b, c in results["cycles"][:_MAX_CYCLES_LISTED]
    ]
    if more := len(results["cycles"]) - len(cycles):
        cycles.append(f"--json lists {more} more such cycles.")
    show_warnings(console, cycles + results["warnings"])


def show_report(console: Console, report: Document) -> None:
    ranked = iter(report["ranking"])
    for environment in report["environments"]:
        _show_ranking(console, environment, list(islice(ranked, environment["configurations"])))
    show_warnings(console, report["warnings"])
    if figures := report["figures"]:
        console.print(f"Figures: {len(figures)} in {Path(figures[0]).parent}")
    console.print(f"Tables: {', '.join([report['csv'], *report['tables']])}")
    console.print(f"Report: {report['page']}", style="bold")


def _show_ranking(console: Console, environment: Document, ranked: list[Document]) -> None:
    heading = "{environment}, by {metric}".format(**environment)
    heading += " (lower is better)" if environment["mode"] == "min" else ""
    heading += " in the final evaluation" if ranked[0]["final"] else " in training"
    if environment["random"] is not None:
        heading += f". A random policy gets {number(environment['random'])}."
    console.print(printable(heading), style="bold")
    rows = [
        {"#": str(each["rank"]), "Configuration": each["label"], "IQM": number(each["iqm"])}
        | {"Mean": number(each["mean"]), "95% interval": span(each["interval"])}
        | {"Seeds": ", ".join(number(seed["score"]) for seed in each["seeds"])}
        | {"Caveats": "; ".join(each["caveats"])}
        for each in ranked
    ]
    lines = []
    for each in environment["baselines"]:
        row = {"Configuration": f"baseline {each['name']}", "95% interval": span(each["interval"])}
        rows.append(row | dict.fromkeys(("IQM", "Mean"), number(each["score"])))
        if difference := each["differences"].get("1"):
            lines.append(sentence(ranked[0]["label"], each["name"], **difference))
    pairs = environment["probability_of_improvement"]
    for each in (pair for pair in pairs if pair["first"] == pairs[0]["first"]):
        text = "{first} beats {second} with probability {probability:.0%}".format(**each)
        lines.append(text + " ({:.0%} to {:.0%}).".format(*each["interval"]))
    if command := environment["reproduce"]:
        lines += ["", f"To reproduce the best trial: {command}"]
    show_table(console, rows)
    console.print("".join(f"{printable(line)}\n" for line in lines))


def _show_conditions(console: Console, heading: str, scores: Document) -> None:
    heading = f"{heading} from seed {{seed}}, {_MANNERS[scores['explore']]}"
    console.print(heading.format(**scores), style="bold")
    if changed := scores["changed_args"]:
        console.print(f"With {', '.join(f'{key} {value}' for key, value in changed.items())}")


def _return(scores: Document) -> str:
    return f"{number(scores['return_mean'])} ({span(scores['return_interval'])})"


def _limits(baseline: Document) -> tuple[float, float] | None:
    return None if baseline["low"] is None else (baseline["low"], baseline["high"])
