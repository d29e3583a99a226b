"""Tune's ASHA and PBT, made to go on from a run directory."""

import math
import zlib
from types import SimpleNamespace
from typing import Any

from ray import tune
from ray.tune.schedulers import ASHAScheduler, PopulationBasedTraining

from harness.config import Trial
from harness.config.search import Distribution, Search
from harness.sampling.seeding import seeded_globally
from harness.training.ledger import Ledger

_LONGEST_TRIAL = 10**9


def config_of(trial: Trial) -> dict[str, Any]:
    """A trial as Tune and TensorBoard's table of parameters see it."""
    values = {path: _plain(value) for path, value in trial.params.items()}
    return {"trial": {"id": trial.id, "seed": trial.seed, **values}}


def params_in(config: dict[str, Any], search: Search) -> dict[str, Any]:
    """The searched values in a config that PBT may have changed."""
    params = {}
    for path, distribution in search.space.items():
        value = config["trial"][path]
        params[path] = next((o for o in distribution.options or () if _plain(o) == value), value)
    return params


def name_of(trial: Any) -> str:
    return str(trial.config["trial"]["id"])


def scheduler_for(search: Search, ledger: Ledger) -> Any:
    if search.scheduler == "asha":
        return _Asha(search, ledger)
    return _Pbt(search, ledger) if search.scheduler == "pbt" else None


def _plain(value: Any) -> Any:
    return value if isinstance(value, int | float | str) else str(value)


def _score(result: dict[str, Any]) -> float:
    return math.nan if result.get("score") is None else result["score"]


class _Asha(ASHAScheduler):
    """Knows a trial by our id, which outlasts Tune's when the trial is started again."""

    def __init__(self, search: Search, ledger: Ledger) -> None:
        super().__init__(
            "iterations", "score", "max", _LONGEST_TRIAL, search.every, search.reduction_factor
        )
        for name in ledger.entries:
            for row in ledger.run.trial(name).rows():
                self._judge(name, row)

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        return self._judge(name_of(trial), result)

    def on_trial_complete(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> None:
        pass

    def _judge(self, name: str, result: dict[str, Any]) -> str:
        if result.get("score") is None:
            return str(self.CONTINUE)
        trial = SimpleNamespace(trial_id=name)
        return str(self._brackets[0].on_result(trial, result["iterations"], result["score"]))


class _Pbt(PopulationBasedTraining):
    """In step: all trials end a round before any is replaced. So a copy is as old as the trial
    that it replaces, and a population larger than the machine takes turns."""

    def __init__(self, search: Search, ledger: Ledger) -> None:
        self._search = search
        furthest = max(ledger.entries[name].iterations for name in ledger.unfinished)
        super().__init__(
            time_attr="round",
            metric="score",
            mode="max",
            perturbation_interval=1,
            burn_in_period=furthest // search.every + 1,
            hyperparam_mutations={"trial": {p: _domain(d) for p, d in search.space.items()}},
            log_config=False,
            synch=True,
        )

    def on_trial_add(self, tune_controller: Any, trial: Any) -> None:
        # Tune refuses any searcher here, but ours only hands out the trials.
        super().on_trial_add(SimpleNamespace(search_alg=None), trial)
        state = self._trial_state[trial]
        state.last_perturbation_time = state.last_train_time = self._next_perturbation_sync - 1

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        extra = {"round": result["iterations"] // self._search.every, "score": _score(result)}
        return str(super().on_trial_result(tune_controller, trial, result | extra))

    def choose_trial_to_run(self, tune_controller: Any) -> Any:
        live = [trial for trial in tune_controller.get_trials() if not trial.is_finished()]
        if live and all(trial.status == trial.PAUSED for trial in live):
            states = [self._trial_state[trial] for trial in live]
            if all(state.last_train_time >= self._next_perturbation_sync for state in states):
                # The trial that these wait for has ended, and Tune would leave them waiting.
                for state in states:
                    state.last_perturbation_time = state.last_train_time
                self._next_perturbation_sync += 1
        return super().choose_trial_to_run(tune_controller)

    def _checkpoint_or_exploit(self, trial: Any, *args: Any, **kwargs: Any) -> None:
        """Tune draws from the global streams. Each trial gets its own for each round."""
        ours, number = trial.config["trial"], self._trial_state[trial].last_train_time
        with seeded_globally(zlib.crc32(f"{ours['seed']} {ours['id']} {number}".encode())):
            super()._checkpoint_or_exploit(trial, *args, **kwargs)

    def _get_new_config(self, trial: Any, trial_to_clone: Any) -> tuple[Any, Any]:
        config, operations = super()._get_new_config(trial, trial_to_clone)
        values = config["trial"]
        values.update({key: trial.config["trial"][key] for key in ("id", "seed")})
        for path, distribution in self._search.space.items():
            if distribution.bounds:
                values[path] = min(
                    max(values[path], distribution.bounds[0]), distribution.bounds[1]
                )
        return config, operations


def _domain(distribution: Distribution) -> Any:
    if distribution.options:
        return [_plain(option) for option in distribution.options]
    ((kind, bounds),) = ((k, v) for k, v in distribution.given().items() if v)
    return getattr(tune, kind)(*bounds)
