"""Runs' results as one long table, with a row for each value of each metric."""

import json
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from harness.config.sweep import params_in
from harness.reporting.history import History
from harness.reporting.selection import RunResults, open_runs, short_names
from harness.runs.reader import Location
from harness.runs.summary import TrialSummary

COLUMNS = ["run", "trial", "seed", "iteration", "env_steps", "metric", "value"]


def data_frame(locations: Sequence[Location]) -> pd.DataFrame:
    runs, problems = open_runs(locations)
    for text in problems:
        warnings.warn(text, stacklevel=3)
    names = short_names([each.run for each in runs], may_be_experiment=False)
    frames = [
        _of_trial(name, results, trial)
        for name, results in zip(names, runs, strict=True)
        for trial in results.run.summary.trials
        if results.histories[trial.id]
    ]
    searched = dict.fromkeys(path for each in runs for path in each.study.experiment.search.space)
    whole = pd.concat(frames, ignore_index=True) if frames else pd.DataFrame()
    return whole.reindex(columns=[*COLUMNS, *searched])


def _of_trial(name: str, results: RunResults, trial: TrialSummary) -> pd.DataFrame:
    history = results.histories[trial.id]
    metrics = list(dict.fromkeys(["score", *history.metrics]))
    places, values = [], []
    for each in (history[metric] for metric in metrics):
        places.append(np.flatnonzero(~np.isnan(each)))
        values.append(each[places[-1]])
    of_metric = np.repeat(np.arange(len(metrics)), list(map(len, places)))
    of_iteration = np.concatenate(places)
    columns = {
        "run": name,
        "trial": trial.id,
        "seed": trial.seed,
        "iteration": history["iterations"].astype(int)[of_iteration],
        "env_steps": history["env_steps"].astype(int)[of_iteration],
        "metric": pd.Series(metrics).array.take(of_metric),
        "value": np.concatenate(values),
    }
    settings = dict(_settings(results, trial, history))
    return pd.DataFrame(
        columns | {path: each.take(of_iteration) for path, each in settings.items()}
    )


def _settings(
    results: RunResults, trial: TrialSummary, history: History
) -> Iterator[tuple[str, Any]]:
    """Each searched setting's value in each iteration. Under PBT it changes as the trial goes."""
    search, (configs, index) = results.study.experiment.search, history.configs()
    versions = [
        params_in(config, search) if search.scheduler == "pbt" and config else trial.params
        for config in configs
    ]
    for path in trial.params:
        values = [version[path] for version in versions]
        # A list in a cell cannot be grouped by.
        cells = [json.dumps(each) if isinstance(each, list | dict) else each for each in values]
        yield path, pd.Series(cells).array.take(index)
