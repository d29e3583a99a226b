"""Runs' results as one long table, with a row for each value of each metric."""

import json
import warnings
from collections.abc import Sequence

import numpy as np
import pandas as pd

from harness.config.sweep import params_in
from harness.reporting.configuration import RunResults, folder_names, open_runs
from harness.runs.reader import Location
from harness.runs.summary import TrialSummary

COLUMNS = ["run", "trial", "seed", "iteration", "env_steps", "metric", "value"]


def data_frame(locations: Sequence[Location]) -> pd.DataFrame:
    runs, problems = open_runs(locations)
    for text in problems:
        warnings.warn(text, stacklevel=3)
    frames = [
        _of_trial(results, trial).assign(run=name, trial=trial.id, seed=trial.seed)
        for name, results in zip(folder_names(runs), runs, strict=True)
        for trial in results.run.summary.trials
        if results.histories[trial.id]
    ]
    searched = dict.fromkeys(path for each in runs for path in each.study.experiment.search.space)
    whole = pd.concat(frames, ignore_index=True) if frames else pd.DataFrame()
    return whole.reindex(columns=[*COLUMNS, *searched])


def _of_trial(results: RunResults, trial: TrialSummary) -> pd.DataFrame:
    history, search = results.histories[trial.id], results.study.experiment.search
    metrics, places, values = list(dict.fromkeys(["score", *history.metrics])), [], []
    for each in (history[metric] for metric in metrics):
        places.append(np.flatnonzero(~np.isnan(each)))
        values.append(each[places[-1]])
    columns = {"iteration": history["iterations"], "env_steps": history["env_steps"]}
    iterations = pd.DataFrame(columns).astype(int)
    is_pbt = search.scheduler == "pbt"  # It changes the settings as the trial goes.
    params = [params_in(c, search) if is_pbt and c else trial.params for c in history.configs]
    for path in trial.params:
        cells = (each[path] for each in params)  # Pandas cannot group by a list or a dict.
        iterations[path] = [json.dumps(c) if isinstance(c, list | dict) else c for c in cells]
    names = pd.Series(metrics).array.repeat(list(map(len, places)))
    rows = iterations.take(np.concatenate(places))
    return rows.assign(metric=names, value=np.concatenate(values))
