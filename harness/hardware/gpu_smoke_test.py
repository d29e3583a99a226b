"""A program: runs a forward and a backward pass on each GPU, and checks them against the CPU's.

A GPU can be listed and still have no kernels or libraries, so only running on it proves that it
works. The pass has a convolution for cuDNN and a matrix product for cuBLAS. TensorFlow compiles the
product with XLA, as training does: that can abort the process, so it must fail here first.

Usage: gpu_smoke_test.py tensorflow|torch gpu|cpu. It prints a line of JSON after each stage.
"""

import ctypes
import json
import re
import signal
import sys
from pathlib import Path
from typing import Any

import numpy as np

_RNG = np.random.default_rng(0)
IMAGES = _RNG.standard_normal((4, 8, 8, 3), np.float32)
FILTERS = 0.2 * _RNG.standard_normal((3, 3, 3, 8), np.float32)
MATRIX = 0.1 * _RNG.standard_normal((288, 16), np.float32)


def report(**fields: Any) -> None:
    print(json.dumps(fields), flush=True)


def start_driver() -> None:
    """Initialise CUDA. The library is loaded by name, as its path differs under WSL2."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        sys.exit(f"The CUDA driver's library does not load: {error}")
    text, version = ctypes.c_char_p(), ctypes.c_int()
    if code := cuda.cuInit(0):
        cuda.cuGetErrorString(code, ctypes.byref(text))
        sys.exit(f"CUDA does not start. Error {code}: {(text.value or b'').decode()}")
    cuda.cuDriverGetVersion(ctypes.byref(version))
    report(cuda=version.value)


def tensorflow_architectures(include: Path) -> list[str]:
    """Read from a header, as `get_build_info` lacks them. Wheels hold PTX only for the newest."""
    header = include / "third_party/gpus/cuda/cuda_config.h"
    text = header.read_text() if header.exists() else ""
    listed = re.search(r"#define TF_CUDA_COMPUTE_CAPABILITIES (.*)", text)
    numbers = sorted(map(int, re.findall(r"\d+", listed[1]))) if listed else []
    return [f"sm_{each}" for each in numbers] + [f"compute_{each}" for each in numbers[-1:]]


def tensorflow_passes(kind: str) -> tuple[Any, list[str]]:
    import tensorflow as tf

    report(architectures=tensorflow_architectures(Path(tf.sysconfig.get_include())))
    tf.config.set_soft_device_placement(False)

    def run(device: str) -> Any:
        product = tf.function(tf.matmul, jit_compile=True, autograph=False)
        with tf.device(device), tf.GradientTape() as tape:
            filters = tf.Variable(FILTERS)
            features = tf.nn.conv2d(IMAGES, filters, 1, "VALID")
            loss = tf.reduce_sum(tf.tanh(product(tf.reshape(features, (4, -1)), MATRIX)))
            return tape.gradient(loss, filters).numpy()

    return run, [device.name for device in tf.config.list_logical_devices(kind.upper())]


def torch_passes(kind: str) -> tuple[Any, list[str]]:
    import torch

    def run(device: str) -> Any:
        images, filters, matrix = (
            torch.tensor(a, device=device) for a in (IMAGES, FILTERS, MATRIX)
        )
        filters.requires_grad_()
        features = torch.nn.functional.conv2d(
            images.permute(0, 3, 1, 2), filters.permute(3, 2, 0, 1)
        )
        loss = torch.tanh(features.permute(0, 2, 3, 1).reshape(4, -1) @ matrix).sum()
        return torch.autograd.grad(loss, filters)[0].cpu().numpy()

    # `torch.cuda.get_arch_list` gives nothing when the driver is too old.
    report(architectures=(getattr(torch._C, "_cuda_getArchFlags", str)() or "").split())
    if kind == "cpu":
        return run, ["cpu"]
    torch.cuda.init()
    return run, [f"cuda:{index}" for index in range(torch.cuda.device_count())]


def main(framework: str, kind: str) -> None:
    # PR_SET_PDEATHSIG: end with the parent, and leave nothing holding the GPU.
    ctypes.CDLL(None).prctl(1, signal.SIGKILL)
    if kind == "gpu":
        start_driver()
    run, devices = {"tensorflow": tensorflow_passes, "torch": torch_passes}[framework](kind)
    report(devices=devices)
    if not devices:
        sys.exit(f"{framework} lists no GPU.")
    expected = run("cpu")
    for device in devices:
        # Loose, because recent GPUs multiply float32 with 10 bits of mantissa.
        if not np.allclose(run(device), expected, rtol=0.05, atol=0.05):
            sys.exit(f"{device} computed a gradient that differs from the CPU's")
    report(passed=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
