import pytest

from harness.diagnosis.utilisation import Resources, Utilisation


def row(sampling, learning, environment, utilisation=None):
    gpu = {} if utilisation is None else {"utilisation": utilisation, "memory_mib": 9 * utilisation}
    seconds = {"sampling": sampling, "learning": learning, "environment": environment}
    return {"seconds": seconds, "gpu": gpu}


def test_shares_are_weighted_by_time_and_leave_out_the_first_iteration():
    usage = Utilisation.of([row(99, 99, 0, 0), row(1, 1, 0.5, 50), row(7, 1, 9, 10)])
    assert usage == Utilisation(0.8, pytest.approx(0.2), 0.75, pytest.approx(0.18), 450)


@pytest.mark.parametrize(
    ("measured", "resources", "verdict"),
    [
        (
            row(90, 10, 81, 6),
            Resources(0, 11, 4000, True),
            "The GPU worked 6% of the time: the environment's step() takes 81%; 10 idle cores "
            "could run it: set resources.env_runners to 10.",
        ),
        (row(90, 10, 5, 6), Resources(7, 8, 4000, True), "sampling takes 90%; no core is idle"),
        (
            row(90, 10, 5, 6),
            Resources(4, 9, 400, True),
            "to 8 (each would take 50 steps an iteration)",
        ),
        (row(90, 10, 5, 6), Resources(7, 8, 4000, True), "and try resources.act_on: gpu."),
        (row(90, 10, 5, 6), Resources(7, 8, 4000, True, acts_on_gpu=True), "has more rows."),
        (row(90, 10, 81, 6), Resources(7, 8, 4000, True), "or a batched environment."),
        (row(90, 10, 81, 6), Resources(0, 8, 4000, True, is_batched=True), "81%; more worlds"),
        (row(2, 8, 1, 20), Resources(7, 8, 4000, True), "80%; a larger training.minibatch_size"),
        (row(2, 8, 1, 75), Resources(7, 8, 4000, True), "75% of the time: it is kept busy."),
        (row(2, 8, 1), Resources(7, 8, 4000, True), "whose driver reports no utilisation"),
        (row(2, 8, 1), Resources(0, 2, 4000, False), "on the CPU: learning takes 80%; a GPU"),
        (row(8, 2, 0), Resources(0, 9, 4000, False, True), "waiting for clients takes 80%."),
    ],
)
def test_the_verdict_names_the_cause_and_the_setting(measured, resources, verdict):
    assert verdict in Utilisation.of([measured]).verdict(resources)
