"""Runs the unfinished trials as one Tune experiment."""

import tempfile

from ray import tune

from harness.checks.prepare import Prepared
from harness.cluster import local, ray_patches
from harness.signals import Signals
from harness.training.tune.callback import TrialCallback
from harness.training.tune.loggers import Loggers
from harness.training.tune.pbt import Pbt
from harness.training.tune.recorder import RunRecorder
from harness.training.tune.schedulers import Asha, name_of
from harness.training.tune.searcher import TrialQueue
from harness.training.tune.trackers import trackers
from harness.training.tune.trainable import Trainable


def fit(prepared: Prepared, recorder: RunRecorder, signals: Signals, temp: str | None) -> None:
    """Train until every trial has ended. Raises the error that stopped the whole run, if any."""
    experiment, search = prepared.study.experiment, prepared.study.experiment.search
    is_pbt = search.scheduler == "pbt"
    at_once = len(recorder.unfinished) if is_pbt else prepared.plan.concurrent_trials
    queue = TrialQueue(prepared.study, recorder, at_once)
    callback = TrialCallback(prepared, recorder, queue, signals)
    Trainable.resources_for = callback.resources_for
    scheduler = Asha(search, recorder, queue) if search.scheduler == "asha" else None
    variables = {
        "TUNE_MAX_PENDING_TRIALS_PG": str(at_once),
        "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
        # Nothing reads Tune's own state, which it would write for all trials every ten seconds.
        "TUNE_GLOBAL_CHECKPOINT_S": "1e9",
        # The newer output prints a banner, with an endless number of trials, at any verbosity.
        "RAY_AIR_NEW_OUTPUT": "0",
    }
    # Nothing of Tune's own is kept. It would recreate the run's folder if that were deleted.
    with tempfile.TemporaryDirectory(
        prefix="harness-tune-", dir=temp, ignore_cleanup_errors=True
    ) as storage:
        tuner = tune.Tuner(
            Trainable,
            tune_config=tune.TuneConfig(
                search_alg=queue,
                scheduler=Pbt(search, prepared.plan, recorder, callback) if is_pbt else scheduler,
                num_samples=-1,
                reuse_actors=False,
                trial_name_creator=name_of,
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(
                name="tune",
                storage_path=storage,
                stop=callback,
                callbacks=[
                    callback,
                    Loggers(recorder),
                    *trackers(experiment, recorder.run, recorder.listener.on_message),
                ],
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
                verbose=0,
            ),
        )
        try:
            with (
                recorder.replanner.prober,
                local.variables(variables),
                local.naming_a_full_temp(),
                ray_patches.running_tune(is_private=not experiment.resources.address),
            ):
                tuner.fit()
            callback.check_closings(timeout=1)
        finally:
            callback.save_all()
    if callback.failure:
        raise callback.failure
