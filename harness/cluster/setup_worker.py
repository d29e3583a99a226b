"""Starts a worker that has a runtime environment, in place of Ray's program of the same name.

Ray recognises its launcher by this file name. The program loads ray_patches.py by its path, as
importing the harness package would slow down the start of every worker.
"""

import os
import sys
from importlib import util

if __name__ == "__main__":
    folder = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    spec = util.spec_from_file_location("ray_patches", os.path.join(folder, "ray_patches.py"))
    assert spec and spec.loader
    ray_patches = util.module_from_spec(spec)
    spec.loader.exec_module(ray_patches)
    os.environ.pop("HARNESS_FORK_SERVER", None)  # A fork would not be in that environment.
    ray_patches.run_worker_launcher()
