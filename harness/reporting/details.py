"""The parts of a report that are about settings: those that differ, and how to repeat the best."""

import json
import shlex
from pathlib import Path
from typing import Any

from harness.reporting.configuration import shown
from harness.reporting.environments import portable
from harness.reporting.ranking import Ranking


def differences(ranking: Ranking) -> dict[str, list[str]]:
    """Each setting that differs between the configurations, with its value in each."""
    each = [
        {key: portable(value, c.run.path) for key, value in (c.settings | c.params).items()}
        for c in ranking.configurations
    ]
    keys = dict.fromkeys(key for settings in each for key in settings)
    return {
        key: [shown(settings[key]) if key in settings else "-" for settings in each]
        for key in keys
        if not key.startswith(("name", "seeds", "search.", "tags", "notes"))
        and any(settings.get(key) != each[0].get(key) for settings in each)
    }


def reproduction(ranking: Ranking) -> str | None:
    """The command that repeats the best trial.

    It fixes the numbers of runners and environments, since they decide where trajectories are cut.
    """
    run, study = ranking.best.run, ranking.best.study
    if not (trial := ranking.best_trial):
        return None
    values: dict[str, Any] = {}
    # Under PBT a trial depends on the whole population, so the whole search is repeated.
    if study.experiment.search.scheduler != "pbt":
        values = {"search": None} if trial.params else {}
        values |= run.trial_at(study, trial.id).params | {"seeds": [trial.seed]}
    plan = run.plan.get("plan", {}).get("trials", {}).get(trial.id, {})
    if not study.experiment.env.is_external:
        values |= {
            f"resources.{k}": plan[k] for k in ("env_runners", "envs_per_runner") if k in plan
        }
    folder = run.path.relative_to(Path.cwd()) if run.path.is_relative_to(Path.cwd()) else run.path
    words = ["harness", "train", str(folder / "experiment.yaml")]
    for path, value in values.items():
        words += ["--set", f"{path}={json.dumps(value, ensure_ascii=False)}"]
    return shlex.join(words)
