"""What the final evaluation found, and how a policy does beside its baselines, as text."""

from typing import Any

from rich.console import Console

from harness import estimates
from harness.cli.tables import label, score, show_table, span
from harness.config.score import sign_of
from harness.runs.final import Difference, Figures
from harness.runs.summary import Summary, TrialSummary

_MAX_LISTED = 12
_WORDS = {"better": "is better than", "worse": "is worse than", "can't tell": "can't be told from"}


def show_final(console: Console, summary: Summary) -> None:
    ranked = [(trial, trial.final) for trial in summary.ranked() if trial.final]
    if not ranked:
        return
    best, final = ranked[0]
    rows = [
        [
            label(trial) + _stage(trial),
            str(own.iteration),
            "sampled" if own.explore else "greedy",
            *_cells(own),
        ]
        for trial, own in ranked[:_MAX_LISTED]
    ]
    if more := len(ranked) - len(rows):
        rows.append([f"and {more} more"])
    rows += [
        [f"baseline {name}{_stage(best)}", "", "", *_cells(each)]
        for name, each in final.baselines.items()
    ]
    title = f"Final evaluation, {final.episodes:,} fresh episodes"
    metric = final.metric or "Score"
    show_table(console, (title, "Iteration", "Actions", metric, "95% interval"), rows)
    seeds = next(each for each in summary.configurations() if best in each)
    subject = "The best configuration" if summary.trials != seeds else "The policy"
    subject += f", over {len(seeds)} seeds," if seeds[1:] else ""
    for name in final.baselines:
        sign = sign_of(final.mode)
        if difference := Difference.over_seeds([t.final for t in seeds if t.final], name, sign):
            console.print(sentence(subject, name, *difference), style="bold", soft_wrap=True)


def sentence(
    subject: str, name: str, mean: float, interval: Any, verdict: estimates.Verdict
) -> str:
    limits = f" (95% interval {span(interval)})" if interval else ""
    return (
        f"{subject} {_WORDS[verdict]} the baseline {name}: the difference is {score(mean)}{limits}."
    )


def _stage(trial: TrialSummary) -> str:
    return f", stage {trial.curriculum_stage}" if trial.curriculum_stages > 1 else ""


def _cells(figures: Figures) -> list[str]:
    estimate = figures.estimate()
    return [score(figures.score), span(estimate and estimate.interval())]
