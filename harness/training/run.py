"""The main path: inspect, plan, start, fit, summarise."""

import shutil
import signal
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any

from harness import backends, environ, usercode
from harness.checks import resume as resuming
from harness.checks import tracking, warm_start
from harness.checks.description import describe
from harness.checks.prepare import Prepared, prepare
from harness.checks.slow_check import report_if_slow
from harness.cluster import local, remote
from harness.config import Study, secret_store, variables
from harness.errors import ConfigError, HardwareError, HarnessError, Interrupted, TrialError
from harness.events import RunListener
from harness.inference.final import judge
from harness.runs import checkpoint, provenance, task
from harness.runs.directory import (
    EXPERIMENT,
    PLAN,
    SUMMARY,
    RunDirectory,
    blanking_logs,
    check_unused,
    folder_name,
    resume_command,
)
from harness.runs.files import sources
from harness.runs.reader import Location, StoredRun
from harness.runs.s3.mirror import S3Mirror, is_address
from harness.runs.summary import Summary
from harness.signals import Signals
from harness.training import final
from harness.training.tune.recorder import RunRecorder


def check(study: Study, listener: RunListener) -> dict[str, Any]:
    with (
        local.variables(_variables(study)),
        environ.restored(),
        report_if_slow(listener.on_message),
        sources.for_training(study) as notes,
    ):
        description = describe(prepare(study, Path("runs"), listener, will_train=False))
    usercode.forget_all_but(())  # What their imports have set is undone.
    return description | {"warnings": description["warnings"] + description["notes"] + notes}


def train(study: Study, out: Location | None, listener: RunListener) -> tuple[Path, Summary]:
    bucket = S3Mirror(str(out)) if is_address(out) else None
    folder = None if bucket or out is None else Path(out)
    with _session(study) as (signals, held):
        if bucket:
            bucket.check_unused()
            held.enter_context(bucket.held())
            bucket.check_unused()  # Check again, now that we hold the lease.
        elif folder:
            check_unused(folder)
        notes = held.enter_context(sources.for_training(study))
        with environ.restored(), report_if_slow(listener.on_message):
            prepared = prepare(study, folder or Path("runs"), listener)
        prepared = prepared.with_notes(notes)
        local.refuse_second_ray()
        signals.defer_first = True
        run = RunDirectory.create(study.experiment.name, folder)
        held.enter_context(_removed_unless_stored(run))
        held.enter_context(run.held())
        return _run_to_end(prepared, RunRecorder(prepared, run, listener, bucket), signals, bucket)


def places_for(studies: Sequence[Study], out: str | None) -> list[str | None]:
    """A folder under `out` for each of several experiments, named after the experiment."""
    if out is None:
        return [None] * len(studies)
    names = [folder_name(study.experiment.name) for study in studies]
    numbered = (f"{n}-{at}" if names.count(n) > 1 else n for at, n in enumerate(names, 1))
    places = [f"{out.rstrip('/')}/{name}" for name in numbered]
    for place in places:
        S3Mirror(place).check_unused() if is_address(place) else check_unused(Path(place))
    return list(places)


def resume(
    location: Location, overrides: Sequence[str], listener: RunListener
) -> tuple[Path, Summary]:
    with ExitStack() as locks:
        bucket = S3Mirror(str(location)) if is_address(location) else None
        if bucket:
            locks.enter_context(bucket.held())
            location = bucket.folder_to_resume()
        locks.enter_context(StoredRun.open(location).directory.held())
        stored = StoredRun.open(location)  # Read it again, now that we hold the lock.
        study, fallback_study = resuming.study_of(stored, overrides)
        revision = resuming.revision_of(stored, study)
        resuming.refuse_to_start_over(stored, study, revision)
        with _session(study) as (signals, held):
            notes = held.enter_context(sources.for_training(study))
            with environ.restored(), report_if_slow(listener.on_message):
                prepared = prepare(study, stored.path, listener, stored, fallback_study)
            prepared = prepared.with_notes([*stored.warnings, *notes, *revision.notes])
            if resuming.unfinished(stored, study, revision):
                local.refuse_second_ray()
            signals.defer_first = True
            recorder = RunRecorder(prepared, stored.directory, listener, bucket)
            try:
                if stored.is_rebuilt:
                    stored.directory.set_aside(SUMMARY)
                recorder.take_over(stored.summary, revision)
            except OSError as error:
                raise _unwritable(stored.directory, error) from None
            return _run_to_end(prepared, recorder, signals, bucket)


@contextmanager
def _removed_unless_stored(run: RunDirectory) -> Iterator[None]:
    """A new run without its settings cannot be resumed, and would only block its `--out`."""
    try:
        yield
    finally:
        if not any((run.path / name).exists() for name in (EXPERIMENT, "tune")):
            shutil.rmtree(run.path, ignore_errors=True)


@contextmanager
def _session(study: Study) -> Iterator[tuple[Signals, ExitStack]]:
    with local.variables(_variables(study)), Signals() as signals, ExitStack() as held:
        try:
            yield signals, held
        except Interrupted:
            raise
        except KeyboardInterrupt:
            raise Interrupted(signals.received or signal.SIGINT) from None
        finally:
            usercode.forget_all_but(())  # The next run may use edited versions of these files.


def _variables(study: Study) -> dict[str, str]:
    experiment = study.experiment
    ours = local.FOR_WORKERS if experiment.resources.address else local.ENVIRONMENT
    return ours | backends.ENVIRONMENT[experiment.framework] | tracking.environment(experiment)


def _run_to_end(
    prepared: Prepared, recorder: RunRecorder, signals: Signals, bucket: S3Mirror | None
) -> tuple[Path, Summary]:
    with blanking_logs(lambda: recorder.run), ExitStack() as stack:
        failure, is_abrupt = _train_and_judge(prepared, recorder, signals, stack)
    run = recorder.run
    if failure and not (run.path / EXPERIMENT).exists():
        raise failure
    if not is_abrupt:
        _write_report(recorder, prepared, may_play=not signals.received)
    if not recorder.finish_mirror():
        incomplete = TrialError(f"The bucket lacks a part of the run. It is in {run.path}")
        failure, bucket = failure or recorder.failure or incomplete, None
    recorder.listener.on_end(recorder.summary, run.path)

    resume_hint = f"To continue: {resume_command(bucket.address if bucket else run.path)}"
    if failure:
        kind = next(k for k in (HardwareError, ConfigError, TrialError) if isinstance(failure, k))
        raise kind(f"{failure}\nWhat was saved before is intact. {resume_hint}")
    if recorder.summary.status == "interrupted":
        raise Interrupted(signals.received or signal.SIGINT, resume_hint)
    lacks_final = judge.is_wanted(prepared.study.experiment) and not recorder.summary.final_seconds
    if signals.received and lacks_final:
        raise Interrupted(signals.received, f"The final evaluation is missing. {resume_hint}")
    if recorder.summary.status == "failed":
        raise TrialError(f"{_failures(recorder.summary)}\nThe full logs are in {run.logs}")
    return run.path, recorder.summary


def _train_and_judge(
    prepared: Prepared, recorder: RunRecorder, signals: Signals, stack: ExitStack
) -> tuple[HarnessError | None, bool]:
    """What has ended the run, if an error did, and whether a second signal did."""
    is_abrupt, own = False, None
    failure: HarnessError | None = None

    @contextmanager
    def noting_the_end() -> Iterator[None]:
        nonlocal failure, is_abrupt
        try:
            yield
        except KeyboardInterrupt:
            signals.received, is_abrupt = signals.received or signal.SIGINT, True
        except HarnessError as error:
            failure = error
        except OSError as error:
            failure = failure or _unwritable(recorder.run, error)
        except BaseException as error:
            recorder.close("failed", repr(error))
            raise

    with noting_the_end():
        _write_inputs(prepared, recorder)
        own = stack.enter_context(final.waiting_judge(prepared, recorder))
        if recorder.unfinished and not signals.received:
            _fit(prepared, recorder, signals)
    with noting_the_end():
        cause = str(failure) if failure else None
        recorder.close("interrupted" if signals.received else "failed", cause)
        has_finished = any(trial.status == "finished" for trial in recorder.summary.trials)
        if own and has_finished and not (failure or recorder.failure or signals.received):
            final.evaluate(own, prepared, recorder, signals)
    return failure, is_abrupt


def _unwritable(run: RunDirectory, error: OSError) -> TrialError:
    return TrialError(f"Cannot write to {run.path}: {error.strerror or error}.")


def _write_inputs(prepared: Prepared, recorder: RunRecorder) -> None:
    """Write the settings, plan, code and initial weights, so that the run is self-contained."""
    run, study = recorder.run, prepared.study
    description, is_resumed = describe(prepared), (run.path / EXPERIMENT).exists()
    recorder.save_summary()
    copied = recorder.replanner.copied_sources = sources.copy(run.path, study)
    relocated = sources.relocated(study.experiment, copied, run.path)
    description["task"] = task.describe(relocated)
    description["fingerprints"] = task.fingerprints(relocated, run.path)
    if prepared.initial and not (initial := run.path / warm_start.INITIAL).exists():
        initial.mkdir()
        checkpoint.write(prepared.initial, initial)
    settings = warm_start.pointing_at_the_copy(study.resolved())
    description["notes"] += secret_store.save(variables.values_in(settings))
    run.write_experiment(settings, copied)
    run.write_json(PLAN, description)
    # This comes last, so that a run that is killed while git is slow can be resumed.
    description["notes"] += provenance.record(run, study, is_resumed=is_resumed)
    recorder.open(description)


def _fit(prepared: Prepared, recorder: RunRecorder, signals: Signals) -> None:
    experiment, recorder.replanner.run = prepared.study.experiment, recorder.run.path
    if experiment.resources.address:
        cluster: AbstractContextManager[str | None] = remote.joined(experiment, recorder.run.path)
    else:
        cluster = _private_ray(prepared, recorder)
    with cluster as temp:
        if not signals.received:
            try:
                _import_tuner().fit(prepared, recorder, signals, temp)
                if experiment.resources.address:
                    remote.collect_files(recorder.run.path)
            finally:
                for text in sources.free_native_outputs():
                    recorder.listener.on_message(f"Warning: {text}")


def _private_ray(prepared: Prepared, recorder: RunRecorder) -> AbstractContextManager[str]:
    """It imports once what the trials need, so that no trial's new process has to."""
    framework, specs = prepared.study.experiment.framework, prepared.specs.values()
    wanted = {
        "harness.training.tune.tuner": True,
        f"harness.backends.{framework}.backend": any(spec.paths.needs_framework for spec in specs),
        f"harness.backends.{framework}.custom": any(spec.in_framework for spec in specs),
        f"harness.rllib.{framework}.algorithm": any(spec.paths.needs_rllib for spec in specs),
    }
    preload = [module for module, is_wanted in wanted.items() if is_wanted]
    has_light_runners = any(
        spec.plan.env_runners and not spec.paths.runners_need_framework for spec in specs
    )
    return local.private_ray(
        prepared.plan, lambda: recorder.run.logs / "ray", _import_tuner, preload, has_light_runners
    )


def _import_tuner() -> Any:
    with usercode.importing_quickly():
        from harness.training.tune import tuner

    return tuner


def _write_report(recorder: RunRecorder, prepared: Prepared, *, may_play: bool) -> None:
    allowed = judge.time_allowed(recorder.summary, prepared.plan.concurrent_trials)
    try:
        with usercode.importing_quickly():
            from harness.reporting import report

        report.write_in_run(
            recorder.run.path, recorder.listener.on_message, allowed / 2 if may_play else 0
        )
    except Exception as error:  # The results matter more than their report.
        recorder.listener.on_message(f"Warning: there is no report.html: {error}")


def _failures(summary: Summary) -> str:
    by_error: dict[str, list[str]] = {}
    for trial in summary.trials:
        if trial.status == "failed":
            by_error.setdefault(trial.error or "Tune gave no cause.", []).append(trial.id)
    return "\n".join(f"{', '.join(names)} failed:\n{error}" for error, names in by_error.items())
