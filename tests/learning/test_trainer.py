import subprocess
import sys

from tests.support import USERS_ENVIRONMENT


def test_the_trainer_and_the_rollout_worker_import_neither_ray_nor_a_framework():
    program = (
        "import sys, harness.learning.trainer, harness.runners.worker\n"
        "print(sorted({'ray', 'tensorflow', 'torch'} & set(sys.modules)))"
    )
    line = [sys.executable, "-c", program]
    assert subprocess.check_output(line, env=USERS_ENVIRONMENT, text=True) == "[]\n"
