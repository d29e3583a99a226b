"""This process's own copy of tests/stored.

Opening a run writes bytecode and links into it, which another part of the tests would trip over.
"""

import shutil
import tempfile
from pathlib import Path

from tests.support import ROOT

_folder = tempfile.TemporaryDirectory()
STORED = shutil.copytree(ROOT / "tests/stored", Path(_folder.name, "stored"))
