"""report.csv, which has a row for each trial and each baseline."""

import csv
import io
from collections.abc import Sequence
from typing import Any

from harness.reporting.ranking import Ranking
from harness.runs import atomic

_OF_CONFIGURATION = ["rank", "name", "run", "iqm", "low", "high"]
_OF_TRIAL = ["seed", "status", "stopped_early", "iterations", "env_steps", "seconds", "return_mean"]
_OF_TRIAL += ["evaluation_return_mean", "learner_device"]
_OF_RANKING = ["environment", "score_metric", "score_mode", "random_score", "mean"]
CSV_SIGNATURE = ",".join([*_OF_CONFIGURATION, "trial", "score"]).encode("utf-8-sig")


def as_csv(rankings: Sequence[Ranking]) -> bytes:
    paths = list(dict.fromkeys(p for r in rankings for c in r.configurations for p in c.params))
    table: list[list[Any]] = [
        [*_OF_CONFIGURATION, "trial", "score", *_OF_TRIAL, *paths, *_OF_RANKING]
    ]
    for ranking in rankings:
        for each in ranking.configurations:
            shared = [each.rank, each.run.summary.name, each.run.path.name, each.iqm]
            random = ranking.random_level() if ranking.has_task_of_best(each) else None
            table += [
                [*shared, *(each.interval or (None, None)), trial.id, score]
                + [getattr(trial, column) for column in _OF_TRIAL]
                + [trial.params.get(path) for path in paths]
                + [ranking.title, *ranking.criterion, random and random.mean, each.mean]
                for trial, score in zip(each.trials, each.scores, strict=True)
            ]
        for baseline in ranking.baselines:
            level = ranking.level_of(baseline)
            cells: dict[str, Any] = dict(
                zip(("low", "high"), (level and level.interval()) or (), strict=False)
            )
            cells |= dict.fromkeys(("iqm", "mean", "score"), level and level.mean)
            named = {
                "name": baseline.label,
                "run": baseline.host.run.path.name,
                "status": "baseline",
            }
            shared = [ranking.title, *ranking.criterion]
            row = cells | named | dict(zip(_OF_RANKING, shared, strict=False))
            table.append([row.get(column) for column in table[0]])
    csv.writer(text := io.StringIO()).writerows([map(atomic.as_cell, row) for row in table])
    return text.getvalue().encode("utf-8-sig", "replace")
