import warnings
from contextlib import contextmanager
from unittest import mock

import pytest


class RealGPU:
    @contextmanager
    def counting_waits(self):
        import torch

        waits = []
        with warnings.catch_warnings(record=True, action="always") as seen:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield waits
            finally:
                torch.cuda.set_sync_debug_mode("default")
        waits += [each for each in seen if "called a synchronizing" in str(each.message)]


@pytest.fixture
def real_gpu():
    import torch

    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return RealGPU()


@pytest.fixture
def pretend_gpu():
    import torch
    from ray.rllib.core.learner.torch import torch_learner

    from harness.backends.torch import cuda_graph
    from tests.placement.pretend_gpu import CPU, GPU, PretendGPU

    with (
        PretendGPU() as pretend,
        torch.backends.cudnn.flags(enabled=False),
        mock.patch.object(torch_learner, "get_device", lambda _, gpus: GPU if gpus else CPU),
        mock.patch.object(cuda_graph, "shared_capturer", return_value=pretend.capturer),
    ):
        yield pretend


@pytest.fixture(params=["pretend_gpu", "real_gpu"])
def gpu(request):
    return request.getfixturevalue(request.param)
