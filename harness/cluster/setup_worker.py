"""A program: Ray's of this name, but for an interpreter whose path has a space or a quote.

Ray hands that path to bash as it is. It knows the program by this file's name.
"""

import os
import runpy
import shlex
import sys
from typing import Any

if __name__ == "__main__":
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    from ray._private.runtime_env.context import RuntimeEnvContext

    stock = RuntimeEnvContext.exec_worker

    def exec_worker(context: Any, *arguments: Any) -> None:
        if os.path.exists(context.py_executable):  # Or it is a command of the user's.
            context.py_executable = shlex.quote(context.py_executable)
        stock(context, *arguments)

    RuntimeEnvContext.exec_worker = exec_worker
    runpy.run_module("ray._private.workers.setup_worker", run_name="__main__")
