"""Runs the command in the test's own process, which saves importing everything again."""

from subprocess import CompletedProcess

import pytest

from harness.cli.app import app


def run_command(capfd, *arguments):
    capfd.readouterr()
    with pytest.raises(SystemExit) as ended:
        app(list(map(str, arguments)), prog_name="harness")
    return CompletedProcess(arguments, ended.value.code, *capfd.readouterr())
