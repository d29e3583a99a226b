"""The scores of one policy over variants of its environment, as text."""

import json
from typing import Any

from rich.console import Console

from harness.cli.tables import score, show_table, show_warnings, span

_MAX_INFOS_LISTED = 6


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
    rows = [
        [
            *map(_as_text, variant["values"].values()),
            score(variant["return_mean"]),
            span(variant["return_interval"]),
            score(variant["random"]["return_mean"]),
            score(variant["episode_len_mean"]),
            *(score(variant["info"].get(key)) for key in listed),
        ]
        for variant in variants
    ]
    show_table(console, (*variants[0]["values"], *header), rows)
    if more := len(infos) - len(listed):
        console.print(f"--csv and --json have {more} more from the infos.")
    show_warnings(console, results["warnings"])


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
