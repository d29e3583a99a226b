"""An evaluation's scores as text: in one environment, or over a grid of its variants."""

import json
from typing import Any

from rich.console import Console

from harness.cli.final_table import sentence
from harness.cli.tables import score, show_conditions, show_table, show_warnings, span

_MAX_INFOS_LISTED = 6


def show_evaluation(console: Console, scores: dict[str, Any]) -> None:
    heading = "{trial}, iteration {iteration}: {episodes} episodes".format(**scores)
    show_conditions(console, heading, scores)
    players = {"Trained": scores, "Random": scores["random"]}
    # In self-play the baselines have met the fixed opponents, and not played these episodes.
    players |= {
        f"Baseline {n}": each for n, each in scores["baselines"].items() if each["policies"]
    }
    parts = {"All agents": list(players.values())}
    for name in scores["policies"] if len(scores["policies"]) > 1 else ():
        parts[name] = [each["policies"][name] for each in players.values()]
    rows = [
        [
            name,
            *(cell for s in own for cell in (score(s["return_mean"]), span(s["return_interval"]))),
        ]
        for name, own in parts.items()
    ]
    for key in scores["info"]:
        means = (score(each["info"].get(key)) for each in players.values())
        rows.append([f"info/{key}", *(cell for mean in means for cell in (mean, ""))])
    show_table(console, ("", *(cell for name in players for cell in (name, "95% interval"))), rows)
    subject = f"By {scores['score_metric']}, the policy" if scores["score_metric"] else "The policy"
    for name, each in scores["baselines"].items():
        if each["difference"] is not None:
            own = subject if each["policies"] else "Against the fixed opponents, the policy"
            text = sentence(own, name, each["difference"], _limits(each), each["verdict"])
            console.print(text, style="bold", soft_wrap=True)
    show_warnings(console, scores["warnings"])
    if scores["video"]:
        console.print(f"Video: {scores['video']}", soft_wrap=True)


def show_grid(console: Console, results: dict[str, Any]) -> None:
    variants = results["variants"]
    heading = "{trial}, iteration {iteration}: {episodes} episodes of each variant from seed {seed}"
    if len(manners := {variant["explore"] for variant in variants}) == 1:
        heading += ", sampling actions" if manners.pop() else ", acting greedily"
    console.print(heading.format(**results), style="bold")
    first, *others = (variant["changed_args"] for variant in variants)
    common = [item for item in first.items() if all(item in other.items() for other in others)]
    if common:
        console.print(f"With {', '.join(f'{k} {v}' for k, v in common)}", soft_wrap=True)

    infos = list(dict.fromkeys(key for variant in variants for key in variant["info"]))
    listed = infos[:_MAX_INFOS_LISTED]
    header = ("Return", "95% interval", "Random", "Length", *(f"info/{key}" for key in listed))
    if has_baselines := any(variant["baselines"] for variant in variants):
        header = ("Player", *header, "The policy is", "Difference")
    rows = []
    for variant in variants:
        for name, each in {"": variant, **variant["baselines"]}.items():
            player = [f"baseline {name}" if name else "policy"] if has_baselines else []
            compared = (
                [each["verdict"], f"{score(each['difference'])} ({span(_limits(each))})"]
                if name
                else []
            )
            rows.append(
                [
                    *map(_as_text, variant["values"].values()),
                    *player,
                    score(each["return_mean"]),
                    span(each["return_interval"]),
                    "" if name else score(variant["random"]["return_mean"]),
                    score(each["episode_len_mean"]),
                    *(score(each["info"].get(key)) for key in listed),
                    *compared,
                ]
            )
    show_table(console, (*variants[0]["values"], *header), rows)
    if more := len(infos) - len(listed):
        console.print(f"--csv and --json have {more} more from the infos.")
    show_warnings(console, results["warnings"])


def _limits(baseline: dict[str, Any]) -> tuple[float, float] | None:
    return None if baseline["low"] is None else (baseline["low"], baseline["high"])


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
