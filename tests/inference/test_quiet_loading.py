"""`load_policy` in a fresh process, where RLlib has not yet given the warnings it gives once."""

import re
import shutil
import subprocess
import sys

from tests.released.stored import STORED
from tests.support import ROOT, USERS_ENVIRONMENT

PROGRAM = """
import sys
import harness
from tests.released.replay import actions_of

built_in, *custom = sys.argv[1:]
harness.load_policy(built_in)
for run in custom:
    actions_of(harness.load_policy(run))

from ray._common.deprecation import deprecation_warning
deprecation_warning("afterwards")
"""
WARNS = """
import logging, warnings
warnings.warn("from the model")
logging.getLogger(__name__).warning("logged by the model")
"""


def test_loading_prints_the_users_warnings_and_none_of_rllibs(framework, tmp_path):
    stored = STORED / "format-1"
    layers = shutil.copytree(stored / f"layers-{framework}", tmp_path / "layers")
    with next(layers.glob("appo/source/**/custom_*.py")).open("a") as model:
        model.write(WARNS)
    runs = stored / framework, layers / "ppo", layers / "appo"
    result = subprocess.run(
        [sys.executable, "-c", PROGRAM, *runs],
        capture_output=True,
        text=True,
        cwd=ROOT,
        env=USERS_ENVIRONMENT,
        timeout=400,
    )
    assert (result.returncode, result.stdout) == (0, ""), result.stderr
    assert "UserWarning: from the model" in result.stderr
    assert "logged by the model" in result.stderr
    # Ray's log lines name a file and a line. Python's warnings name the file's folder.
    (only,) = re.findall(r".*(?:\S+:\d+ -- |[Dd]eprecat|/rllib/).*", result.stderr)
    assert "`afterwards` has been deprecated" in only
