"""The plan and the closing summary, as text."""

from collections.abc import Iterable, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from harness.plan.memory import size_text
from harness.runs.summary import Summary, TrialSummary

_MAX_POLICIES_LISTED = 12


def show_plan(console: Console, description: dict[str, Any]) -> None:
    heading = "{name}: {algorithm} on {framework}, environment {env}".format(**description)
    console.print(heading, style="bold", soft_wrap=True)
    policies = list(description["policies"].items())
    rows: list[Sequence[str]] = [
        (
            name + (" (fixed)" if policy["fixed"] else "" if policy["trainable"] else " (frozen)"),
            ", ".join(policy["patterns"]),
            _abbreviated(policy["agents"]),
            str(policy["inputs"])
            + " with images" * bool(policy["images"])
            + f", and {policy['critic_inputs']} for the critic" * bool(policy["critic_inputs"]),
            policy["action_space"]
            + ", masked" * policy["masked"]
            + f", {policy['neighbour_choices']} scored per neighbour"
            * bool(policy["neighbour_choices"]),
        )
        for name, policy in policies[:_MAX_POLICIES_LISTED]
    ]
    if len(policies) > _MAX_POLICIES_LISTED:
        rows.append((f"and {len(policies) - _MAX_POLICIES_LISTED} more", "", "", "", ""))
    show_table(console, ("Policy", "Matches", "Agents seen", "Inputs", "Action"), rows)

    cost = description["cost"]
    rows = [
        (
            name,
            f"{each['rows']:,}",
            size_text(each["batch_memory"]),
            f"{each['gradient_steps']:,}",
            "custom" if each["weights"] is None else f"{each['weights']:,}",
            size_text(each["network_memory"]),
        )
        for name, each in list(cost["policies"].items())[:_MAX_POLICIES_LISTED]
    ]
    header = "An iteration", "Rows", "Batch memory", "Gradient steps", "Weights", "Network memory"
    show_table(console, header, rows)

    plan = description["plan"]
    rows = [
        ("Ray", f"{plan['num_cpus']} CPUs, {plan['num_gpus']} GPUs", "what this process may use")
    ]
    rows += [(choice["what"], choice["value"], choice["reason"]) for choice in plan["choices"]]
    needs = zip(("RAM", "GPU memory"), cost["footprint"].values(), strict=True)
    memory = ", ".join(f"{size_text(size)} of {kind}" for kind, size in needs if size)
    rows.append(("a trial needs", memory, "at least, besides its processes"))
    rules = " or ".join(
        f"time {timedelta(seconds=round(value))}" if key == "time" else f"{key} {value:,}"
        for key, value in description["stop"].items()
    )
    chosen = "batches of {train_batch_size:,} steps, {num_epochs} epochs, gamma {gamma}"
    rows.append(("preset", description["preset"], chosen.format(**description["training"])))
    if curriculum := description["curriculum"]:
        for number, stage in enumerate(curriculum["stages"]):
            mark = f"until {curriculum['metric']} reaches {stage['until']}"
            args = ", ".join(f"{key} {value}" for key, value in stage["args"].items())
            rows.append((f"stage {number}", args, "to the end" if stage["until"] is None else mark))
    if self_play := description["self_play"]:
        pool = "a snapshot every {snapshot_every} iterations, in a pool of {pool}"
        rows.append(("self-play", " against ".join(self_play["sides"]), pool.format(**self_play)))
        others = f"the others: the pool, {', '.join(self_play['opponents'])}"
        rows.append(
            ("opponents", f"{self_play['latest']:.0%} itself", others * (self_play["latest"] < 1))
        )
    if named := description["score"]:
        better = "lower" if named["mode"] == "min" else "higher"
        rows.append(("score", named["metric"], f"{better} is better"))
    if names := description["baselines"]:
        rows.append(("baselines", ", ".join(names), "they play the final evaluation's episodes"))
    rows.append(("stop at", rules, "the first that is met" if len(description["stop"]) > 1 else ""))
    show_table(console, ("Plan", "", "Why"), rows)
    show_warnings(console, description["warnings"] + description["notes"])


def show_warnings(console: Console, warnings: Iterable[str]) -> None:
    for warning in dict.fromkeys(warnings):
        console.print(f"Warning: {warning}", style="yellow", soft_wrap=True)


def show_training(console: Console, summary: Summary) -> None:
    header = ("Trial", "Status", "Iterations", "Env steps", "Agent steps/s", "Return")
    scored = _score_columns(summary.trials)
    is_staged = any(trial.curriculum_stages > 1 for trial in summary.trials)
    rows = [
        (
            label(trial),
            "stopped early" if trial.stopped_early else trial.status,
            str(trial.iterations),
            f"{trial.env_steps:,}",
            rate(trial),
            score(trial.return_mean),
            *(column[number] for column in scored.values()),
            *[str(trial.curriculum_stage)] * is_staged,
            trial.learner_device or "-",
        )
        for number, trial in enumerate(summary.trials)
    ]
    show_table(console, (*header, *scored, *["Stage"] * is_staged, "Learner"), rows)


def show_findings(console: Console, summary: Summary, run: Path) -> None:
    show_warnings(
        console, [*(t for trial in summary.trials for t in trial.warnings), *summary.warnings]
    )
    _show_diagnoses(console, summary.trials)
    if with_verdict := [trial for trial in summary.trials if trial.verdict]:
        longest = max(with_verdict, key=lambda trial: trial.seconds)
        console.print(
            f"{longest.id}: " * (len(with_verdict) > 1) + f"{longest.verdict}", soft_wrap=True
        )
    if (run / "report.html").exists():
        console.print(f"Report: {run / 'report.html'}", soft_wrap=True)
    console.print(f"Run {summary.status}: {run}", style="bold", soft_wrap=True)


def _score_columns(trials: Sequence[TrialSummary]) -> dict[str, list[str]]:
    """After a resume that changed `score`, trials may differ in their metric."""
    columns, defaults = {}, list(map(default_score, trials))
    if any(trial.self_play for trial in trials):
        columns["Rating"] = list(map(rating, defaults))
        columns["Against fixed"] = [score(trial.common_score) for trial in trials]
    # Against an opponent, the return of all agents may be zero whoever wins.
    elif any(
        not t.score_metric and score(t.score) not in ("-", score(t.return_mean)) for t in trials
    ):
        columns["Score"] = list(map(score, defaults))
    for number, trial in enumerate(trials):
        if trial.score_metric:
            title = trial.score_metric + " (min)" * (trial.score_mode == "min")
            columns.setdefault(title, ["-"] * len(trials))[number] = score(trial.score)
    return columns


def default_score(trial: TrialSummary) -> float | None:
    return trial.default_score if trial.score_metric else trial.score


def _show_diagnoses(console: Console, trials: Sequence[TrialSummary]) -> None:
    """Each symptom once, in the words of the first trial that has it."""
    for symptom in dict.fromkeys(name for trial in trials for name in trial.diagnosis):
        first, *others = (trial for trial in trials if symptom in trial.diagnosis)
        who = f"{first.id}: " * (len(trials) > 1)
        alike = f" Likewise: {_abbreviated([each.id for each in others])}." * bool(others)
        console.print(
            f"Learning: {who}{first.diagnosis[symptom]}{alike}", style="yellow", soft_wrap=True
        )


def show_conditions(console: Console, heading: str, scores: dict[str, Any]) -> None:
    manners = {
        True: "sampling actions",
        False: "acting greedily",
        None: "each acting in its own way",
    }
    manner = manners[scores["explore"]]
    console.print(f"{heading} from seed {scores['seed']}, {manner}", style="bold")
    if changed := scores["changed_args"]:
        text = ", ".join(f"{key} {value}" for key, value in changed.items())
        console.print(Text(f"With {text}"), soft_wrap=True)


def span(interval: Sequence[float] | None) -> str:
    return " to ".join(map(score, interval)) if interval else "-"


def label(trial: TrialSummary) -> str:
    values = [
        f"{k}={v:.3g}" if isinstance(v, float) else f"{k}={v}" for k, v in trial.params.items()
    ]
    return " ".join([trial.id, *values, f"seed={trial.seed}"])


def score(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.1f}" if abs(value) >= 100 else f"{value:.3g}"


def rating(value: float | None) -> str:
    return "-" if value is None else f"{value:z,.0f}"


def rate(trial: TrialSummary) -> str:
    return f"{trial.agent_steps / trial.seconds:,.0f}" if trial.seconds else "-"


def _abbreviated(agents: Sequence[str]) -> str:
    return (
        ", ".join(agents)
        if len(agents) <= 3
        else f"{', '.join(agents[:2])} and {len(agents) - 2} more"
    )


def show_table(console: Console, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=None, pad_edge=False, header_style="bold")
    for title in header:
        table.add_column(Text(title), overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))
    with console.capture() as capture:
        console.print(table)
    lines = "\n".join(line.rstrip() for line in capture.get().splitlines())
    console.print(Text.from_ansi(f"\n{lines}"), soft_wrap=True)
