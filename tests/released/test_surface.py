"""A program that was written against a release keeps working."""

import json

import pytest

import harness
from tests.released.surface import surface
from tests.support import ROOT

RELEASES = sorted(ROOT.glob("tests/stored/*/surface.json"))


@pytest.mark.parametrize("file", RELEASES, ids=lambda file: file.parent.name)
def test_released_names_signatures_flags_settings_and_routes_stay(file):
    released, now = json.loads(file.read_text()), surface()
    assert {fact: now.get(fact, "gone") for fact in released} == released


def test_no_name_becomes_public_by_accident():
    functions = {"train", "check", "schema", "resume", "doctor", "report", "evaluate"}
    functions |= {"load_policy", "export", "serve", "import_experiment", "tournament", "curves"}
    classes = {"Run", "HarnessError", "ConfigError", "HardwareError", "TrialError"}
    assert set(harness.__all__) == functions | classes
    # Importing a submodule of the same name would replace the function.
    assert functions.isdisjoint(each.stem for each in (ROOT / "harness").iterdir())
