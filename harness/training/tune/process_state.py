"""Lets a trial take over the process of one that has ended, with nothing of that one left."""

import ast
import gc
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from harness import usercode

_REPEATABLE = re.compile(
    r"os\.environ|sys\.path\.|warnings\.|logging\.|print\(|([\w.]+\.)?register(_env|_custom_model)?\("
)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class ProcessState:
    """The global random generators are not in it, as each trial seeds them."""

    def __init__(self) -> None:
        self._variables, self._folder = dict(os.environ), os.getcwd()

    def restore(self, *, frees_gpu: bool) -> None:
        """The user's code will be imported afresh. Installed packages stay as they are."""
        os.chdir(self._folder)
        for name in os.environ.keys() - self._variables.keys():
            del os.environ[name]
        os.environ.update(self._variables)
        usercode.forget_all_but(())
        if keras := sys.modules.get("tf_keras"):
            keras.backend.clear_session()
        if frees_gpu:
            gc.collect()


def import_side_effect(source: Path) -> str | None:
    """A line of the code there that may change a library as it is imported, as a patch does.

    A second import in one process would change it again.
    """
    for file in sorted(source.rglob("*.py")):
        try:
            line = next(_side_effects(ast.parse(file.read_bytes())), None)
        except (SyntaxError, ValueError):
            continue  # Nothing can import it.
        if line:
            return f"{file.relative_to(source)}, line {line},"
    return None


def _side_effects(parent: ast.AST) -> Iterator[int]:
    for node in ast.iter_child_nodes(parent):
        is_script = isinstance(node, ast.If) and "__main__" in ast.unparse(node.test)
        if is_script or isinstance(node, (*_DEFINITIONS, ast.expr)):
            continue
        is_call = isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)
        targets = getattr(node, "targets", [getattr(node, "target", None)])
        if not (
            is_call or any(isinstance(each, ast.Attribute | ast.Subscript) for each in targets)
        ):
            yield from _side_effects(node)
        elif isinstance(node, ast.stmt) and not _REPEATABLE.match(ast.unparse(node)):
            yield node.lineno
