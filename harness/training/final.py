"""Ends a run with its final evaluation."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from harness.checks.prepare import Prepared
from harness.inference.final import judge
from harness.inference.workers.count import WORKERS_ON_A_GPU
from harness.plan.trial import TrialSpec
from harness.runs.reader import StoredRun
from harness.signals import Signals
from harness.training.tune.recorder import RunRecorder


@contextmanager
def waiting_judge(prepared: Prepared, recorder: RunRecorder) -> Iterator[judge.Judge | None]:
    """Started before training, so that its imports take none of the evaluation's time."""
    experiment, spec = prepared.study.experiment, prepared.first
    if recorder.summary.final_seconds or not judge.is_wanted(experiment):
        yield None
        return
    preloads = spec.paths.runners_need_framework
    with judge.Judge(experiment, recorder.run, preloads=preloads, sees_gpu=_is_on_gpu(spec)) as own:
        yield own


def evaluate(own: judge.Judge, prepared: Prepared, recorder: RunRecorder, signals: Signals) -> None:
    summary, plan, experiment = recorder.summary, prepared.plan, prepared.study.experiment
    saved = [state for state in recorder.trials.values() if state.summary.checkpoint]
    specs = {
        state.name: recorder.replanner.spec_for(recorder.current_trial(state)) for state in saved
    }
    is_cold = not any(state.timings for state in saved)
    request = judge.request_for(
        StoredRun.open(recorder.run.path), summary, experiment, is_cold=is_cold
    )
    cores = WORKERS_ON_A_GPU if any(map(_is_on_gpu, specs.values())) else plan.num_cpus
    request = replace(
        request,
        workers=min(request.workers, plan.num_cpus, cores),
        layouts={name: spec.layout for name, spec in specs.items()},
        warms_up=any(spec.paths.runners_need_framework for spec in specs.values()),
    )
    own.judge(request, summary, recorder.listener.on_final_evaluation, lambda: signals.received)
    recorder.save_summary()
    judge.raise_if_crashed(summary)


def _is_on_gpu(spec: TrialSpec) -> bool:
    """Whether the environment itself is."""
    return bool(spec.layout.worlds and spec.layout.worlds.is_on_gpu)
