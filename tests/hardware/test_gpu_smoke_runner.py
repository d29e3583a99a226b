"""The child process that tests a GPU. A script plays the part of a child with a real GPU."""

import pytest

from harness.hardware import Gpu, gpu_smoke_runner, verify
from harness.hardware.gpu_smoke_runner import run_kernel

RTX_5090 = Gpu("RTX 5090", capability=120, number=1, uuid="GPU-1abc")
RTX_4090 = Gpu("RTX 4090", capability=89)


@pytest.fixture
def child(tmp_path, monkeypatch):
    def child(*lines):
        opening = "import json, os, sys, time\ntell = lambda **k: print(json.dumps(k), flush=True)"
        (tmp_path / "child.py").write_text("\n".join([opening, *lines]))
        monkeypatch.setattr(gpu_smoke_runner, "_PROGRAM", tmp_path / "child.py")

    return child


def test_the_child_sees_its_gpu_alone(child):
    child("tell(devices=[os.environ['CUDA_VISIBLE_DEVICES']])")
    runs = verify.run_on_each([RTX_5090, RTX_4090], "torch")
    assert [run.devices for _, run in runs] == [["GPU-1abc"], ["0"]]


def test_compiling_gets_a_notice_and_a_longer_limit_and_a_hang_neither(child, monkeypatch):
    monkeypatch.setattr(gpu_smoke_runner, "KERNEL_SECONDS", 2)
    child(
        "print('early output', file=sys.stderr)",
        "tell(architectures=['sm_89', 'sm_90', 'compute_90'])",
        "time.sleep(4 if os.environ['CUDA_VISIBLE_DEVICES'] == 'GPU-1abc' else 600)",
        "tell(passed=True)",
    )
    messages = []
    assert run_kernel("tensorflow", "gpu", RTX_5090, messages.append).passed
    hung = run_kernel("tensorflow", "gpu", RTX_4090, messages.append)
    assert hung.timed_out and hung.output == "early output\n\nIt did not finish in 2 seconds."
    (message,) = messages
    assert "compiling tensorflow's kernels for GPU 1 (RTX 5090)" in message


def test_a_crash_with_no_output_names_its_signal(child):
    child("os.kill(os.getpid(), 11)")
    assert "Segmentation fault" in run_kernel("torch", "gpu", RTX_4090).output


def test_the_installed_build_passes_on_the_cpu_and_covers_the_gpus_in_the_manual(framework):
    run = run_kernel(framework, "cpu")
    assert run.passed and len(run.devices) == 1, run.output

    def verdict(capability):
        gpu = Gpu("", capability=capability)
        return "compiles" if run.needs_compiling(gpu) else not run.lacks_machine_code(gpu)

    old = framework == "tensorflow"
    new = "compiles" if old else True
    expected = {52: False, 61: old, 70: old, 75: True, 86: True, 89: True, 90: True, 120: new}
    assert {capability: verdict(capability) for capability in expected} == expected
    assert bool(verify.kernel_warnings([RTX_5090], framework, run)) == old
