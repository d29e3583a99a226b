"""The plan and the closing summary, as text."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rich.console import Console

from harness.cli.text import Row, show_table, show_warnings
from harness.config.score import sign_of
from harness.estimates import Verdict
from harness.runs.final import Difference, Figures
from harness.runs.summary import Summary, TrialSummary
from harness.wording import duration, in_label, listed, number, size_text, span

_MAX_LISTED = 12
_WORDS = {"better": "is better than", "worse": "is worse than", "can't tell": "can't be told from"}


def show_plan(console: Console, description: dict[str, Any]) -> None:
    heading = "{name}: {algorithm} on {framework}, environment {env}".format(**description)
    console.print(heading, style="bold")
    _show_first(console, [_policy(*each) for each in description["policies"].items()])
    costs = [
        {
            "An iteration": name,
            "Rows": f"{each['rows']:,}",
            "Batch memory": size_text(each["batch_memory"]),
            "Gradient steps": f"{each['gradient_steps']:,}",
            "Weights": "custom" if each["weights"] is None else f"{each['weights']:,}",
            "Network memory": size_text(each["network_memory"]),
        }
        for name, each in description["cost"]["policies"].items()
    ]
    _show_first(console, costs)
    show_table(console, [{"Plan": a, "": b, "Why": c} for a, b, c in _choices(description)])
    show_warnings(console, description["warnings"] + description["notes"])


def _policy(name: str, policy: dict[str, Any]) -> Row:
    name += " (fixed)" if policy["fixed"] else "" if policy["trainable"] else " (frozen)"
    inputs = f"{policy['inputs']} with images" if policy["images"] else str(policy["inputs"])
    inputs += f", and {policy['critic_inputs']} for the critic" if policy["critic_inputs"] else ""
    action = policy["action_space"] + (", masked" if policy["masked"] else "")
    if policy["neighbour_choices"]:
        action += f", {policy['neighbour_choices']} scored per neighbour"
    row = {"Policy": name, "Matches": ", ".join(policy["patterns"])}
    return row | {"Agents seen": listed(policy["agents"]), "Inputs": inputs, "Action": action}


def _choices(description: dict[str, Any]) -> Iterator[tuple[str, str, str]]:
    """The subject, value and reason of each line of the plan."""
    plan, stop = description["plan"], description["stop"]
    yield "Ray", f"{plan['num_cpus']} CPUs, {plan['num_gpus']} GPUs", "what this process may use"
    yield from ((choice["what"], choice["value"], choice["reason"]) for choice in plan["choices"])
    needs = zip(("RAM", "GPU memory"), description["cost"]["footprint"].values(), strict=True)
    memory = ", ".join(f"{size_text(size)} of {kind}" for kind, size in needs if size)
    yield "a trial needs", memory, "at least, besides its processes"
    chosen = "batches of {train_batch_size:,} steps, {num_epochs} epochs, gamma {gamma}"
    yield "preset", description["preset"], chosen.format(**description["training"])
    if curriculum := description["curriculum"]:
        for at, stage in enumerate(curriculum["stages"]):
            until = f"until {curriculum['metric']} reaches {stage['until']}"
            args = ", ".join(f"{key} {value}" for key, value in stage["args"].items())
            yield f"stage {at}", args, "to the end" if stage["until"] is None else until
    if games := description["self_play"]:
        pool = "a snapshot every {snapshot_every} iterations, in a pool of {pool}"
        yield "self-play", " against ".join(games["sides"]), pool.format(**games)
        others = f"the others: the pool, {', '.join(games['opponents'])}"
        yield "opponents", f"{games['latest']:.0%} itself", others if games["latest"] < 1 else ""
    if named := description["score"]:
        yield (
            "score",
            named["metric"],
            f"{'lower' if named['mode'] == 'min' else 'higher'} is better",
        )
    if names := description["baselines"]:
        yield "baselines", ", ".join(names), "they play the final evaluation's episodes"
    rules = (f"time {duration(v)}" if key == "time" else f"{key} {v:,}" for key, v in stop.items())
    yield "stop at", " or ".join(rules), "the first that is met" if len(stop) > 1 else ""
    if (step := description["step_seconds"]) is not None:
        yield "a step", f"{1000 * step:.3g} ms", "in the environment, with its part of a reset"
    if seconds := description["expected_seconds"]:
        yield "expected time", f"about {duration(seconds)}", "to train, by that and the networks"


def show_summary(console: Console, summary: Summary, run: Path) -> None:
    trials = summary.trials
    show_table(console, list(map(_trial, trials)))
    show_final(console, summary)
    show_warnings(
        console, [*(text for trial in trials for text in trial.warnings), *summary.warnings]
    )
    # Each symptom is told once, in the words of the first trial that has it.
    for symptom in dict.fromkeys(name for trial in trials for name in trial.diagnosis):
        first, *others = (trial for trial in trials if symptom in trial.diagnosis)
        who = f"{first.id}: " if len(trials) > 1 else ""
        alike = f" Likewise: {listed(each.id for each in others)}." if others else ""
        console.print(f"Learning: {who}{first.diagnosis[symptom]}{alike}", style="yellow")
    if longest := max((t for t in trials if t.verdict), key=lambda t: t.seconds, default=None):
        console.print(f"{longest.id}: {longest.verdict}" if len(trials) > 1 else longest.verdict)
    if (run / "report.html").exists():
        console.print(f"Report: {run / 'report.html'}")
    console.print(f"Run {summary.status}: {run}", style="bold")


def _trial(trial: TrialSummary) -> Row:
    return {
        "Trial": label(trial),
        "Status": status(trial),
        "Iterations": str(trial.iterations),
        "Env steps": f"{trial.env_steps:,}",
        "Agent steps/s": f"{trial.agent_steps / trial.seconds:,.0f}" if trial.seconds else "-",
        "Return": number(trial.return_mean),
        "Rating": rating(trial) if trial.self_play else "",
        "Against fixed": number(trial.common_score) if trial.self_play else "",
        **own_score(trial),
        "Stage": str(trial.curriculum_stage) if trial.curriculum_stages > 1 else "",
        "Gamma": _gammas(trial),
        "Learner": trial.learner_device or "-",
    }


def _gammas(trial: TrialSummary) -> str:
    """The lowest and the highest of its policies'."""
    shown = [f"{gamma:.4f}".rstrip("0").rstrip(".") for gamma in sorted(trial.gammas.values())]
    return " to ".join(dict.fromkeys(shown[:1] + shown[-1:]))


def show_final(console: Console, summary: Summary) -> None:
    """What the final evaluation found, and how the best does beside the baselines."""
    if not (ranked := [(trial, trial.final) for trial in summary.ranked() if trial.final]):
        return
    best, final = ranked[0]

    def row(name: str, trial: TrialSummary, figures: Figures, at: str = "", how: str = "") -> Row:
        name += f", stage {trial.curriculum_stage}" if trial.curriculum_stages > 1 else ""
        estimate = figures.estimate()
        return {
            f"Final evaluation, {final.episodes:,} fresh episodes": name,
            "Iteration": at,
            "Actions": how,
            final.metric or "Score": number(figures.score),
            "95% interval": span(estimate and estimate.interval()),
        }

    rows = [
        row(label(trial), trial, own, str(own.iteration), "sampled" if own.explore else "greedy")
        for trial, own in ranked
    ]
    _show_first(console, rows, *(row(f"baseline {n}", best, b) for n, b in final.baselines.items()))
    seeds = next(each for each in summary.configurations() if best in each)
    subject = "The best configuration" if summary.trials != seeds else "The policy"
    subject += f", over {len(seeds)} seeds," if seeds[1:] else ""
    finals = [trial.final for trial in seeds if trial.final]
    for name in final.baselines:
        if difference := Difference.over_seeds(finals, name, sign_of(final.mode)):
            console.print(sentence(subject, name, *difference), style="bold")


def _show_first(console: Console, rows: Sequence[Row], *last: Row) -> None:
    more = (
        [{next(iter(rows[0])): f"and {len(rows) - _MAX_LISTED} more"}] if rows[_MAX_LISTED:] else []
    )
    show_table(console, [*rows[:_MAX_LISTED], *more, *last])


def sentence(subject: str, name: str, mean: float, interval: Any, verdict: Verdict) -> str:
    difference = number(mean) + (f" (95% interval {span(interval)})" if interval else "")
    return f"{subject} {_WORDS[verdict]} the baseline {name}: the difference is {difference}."


def label(trial: TrialSummary) -> str:
    values = (f"{path}={in_label(value)}" for path, value in trial.params.items())
    return " ".join([trial.id, *values, f"seed={trial.seed}"])


def status(trial: TrialSummary) -> str:
    return "stopped early" if trial.stopped_early else trial.status


def rating(trial: TrialSummary) -> str:
    value = trial.default_score if trial.score_metric else trial.score
    return "-" if value is None else f"{value:z,.0f}"


def own_score(trial: TrialSummary) -> Row:
    """The score by its name, unless it only repeats the return or the rating."""
    text = number(trial.score)
    if trial.score_metric:
        return {trial.score_metric + (" (min)" if trial.score_mode == "min" else ""): text}
    return {} if trial.self_play or text in ("-", number(trial.return_mean)) else {"Score": text}
