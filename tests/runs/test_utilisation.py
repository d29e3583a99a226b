import pytest

from harness.diagnosis.utilisation import Resources, Utilisation
from harness.hardware import cpu
from harness.plan.resources import TrialPlan


def row(sampling, learning, environment, runner=None, cpu=50, gpu=None):
    seconds = {"sampling": sampling, "learning": learning, "environment": environment}
    return {
        "seconds": seconds | {"runner": runner or sampling},
        "cpu": {"utilisation": cpu},
        "gpu": {} if gpu is None else {"utilisation": gpu, "memory_mib": 9 * gpu},
    }


def had(runners, cores, gpus=1, ahead=0.25, **others):
    return Resources(TrialPlan(env_runners=runners, gpus=gpus, sample_ahead=ahead), cores, **others)


def test_shares_are_weighted_by_time_and_leave_out_the_first_iteration():
    rows = [row(99, 99, 0, gpu=0), row(1, 1, 0.5, 1, 100, 50), row(7, 1, 8, 8, 50, 10)]
    usage = Utilisation.of(rows)
    assert list(vars(usage).values()) == pytest.approx([0.8, 0.2, 0.85, 0.9, 0.6, 0.18, 450])
    assert usage.environment == 0.8


@pytest.mark.parametrize(
    ("measured", "resources", "verdict"),
    [
        (
            row(90, 10, 81, cpu=9, gpu=6),
            had(0, 11),
            "The GPU worked 6% of the time, and the cores were 9% busy: the environment takes 81%; "
            "10 more cores could sample: set resources.env_runners to 11, or auto.",
        ),
        (row(96, 4, 84, cpu=52), had(0, 2, 0), "1 more core could sample"),
        (row(96, 4, 84), had(4, 8, why_no_more_runners="memory"), "the plan left out: memory."),
        (row(90, 10, 81, cpu=95), had(8, 8), "only more cores or a faster environment"),
        (row(90, 10, 5, cpu=95), had(8, 8), "sampling takes 90%; raise resources.envs_per_runner"),
        (row(90, 10, 5, cpu=95), had(8, 8), "and try resources.act_on: gpu."),
        (row(90, 10, 5, cpu=95), had(8, 8, acts_on_gpu=True), "has more rows."),
        (row(90, 10, 90, 95, cpu=5), had(8, 8), "waits for something other than"),
        (row(90, 10, 50, 55), had(8, 8), "wait 45% of the time, which resources.sample_ahead: 1"),
        (row(90, 10, 50, 55), had(8, 8, ahead=1), "raise training.train_batch_size"),
        (row(90, 10, 81), had(0, 8, is_batched=True), "81%; more worlds"),
        (row(2, 8, 1, gpu=20), had(8, 8), "80%; a larger training.minibatch_size"),
        (row(2, 8, 1, gpu=85), had(8, 8), "50% busy: the GPU is kept busy."),
        (row(2, 8, 1), had(8, 8), "whose driver reports no utilisation"),
        (row(2, 8, 1), had(0, 2, 0), "learning takes 80%; a GPU"),
        (row(8, 2, 0), had(0, 9, 0, is_external=True), "waiting for clients takes 80%."),
    ],
)
def test_the_verdict_names_the_cause_and_the_setting(measured, resources, verdict):
    assert verdict in Utilisation.of([measured]).verdict(resources)


@pytest.mark.parametrize(("quota", "expected"), [(2, 30), (1, 60)])
def test_only_the_cores_that_the_process_may_use_are_counted(
    monkeypatch, tmp_path, quota, expected
):
    monkeypatch.setattr(cpu.os, "sched_getaffinity", lambda _: {0, 2})
    monkeypatch.setattr(cpu.Machine, "cores", lambda _: quota)
    monkeypatch.setattr(cpu, "Path", lambda _: tmp_path / "stat")
    (tmp_path / "stat").write_text("cpu0 5 0 0 5 0 0 0 0 0 0\ncpu2 0 0 0 0 0 0 0 0 0 0\n")
    monitor = cpu.CpuMonitor()
    assert monitor.drain() == {}
    lines = "cpu0 45 0 10 55 0 0 0 0 40 0", "cpu1 100 0 0 0 0 0 0 0 0 0", "cpu2 10 0 0 80 10 0 0 0"
    (tmp_path / "stat").write_text("\n".join(lines))
    assert monitor.drain() == {"utilisation": pytest.approx(expected)}
