"""The files around the code: the docs."""

import re

import pytest

from harness.sampling.probe import probe_env
from scripts import settings_reference
from tests.support import ROOT, experiment

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_settings_page_is_up_to_date():
    assert (ROOT / "docs/settings.md").read_text() == settings_reference.page()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_paths_in_the_docs_exist(page):
    text = page.read_text()
    links = [page.parent / link for link in re.findall(r"\]\((?!http|#)([^)#]+)", text)]
    paths = [ROOT / path for path in re.findall(r"\b((?:scripts|configs|tests)/[\w/.-]*\w)", text)]
    assert [str(each) for each in links + paths if not each.exists()] == []


@pytest.mark.parametrize("name", ["Beacons", "BeaconArrays"])
def test_the_environments_in_the_docs_run(tmp_path, name):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/environments.md").read_text(), re.S)
    (tmp_path / "beacons.py").write_text("\n".join(blocks))
    layout = probe_env(experiment(f"{tmp_path}/beacons.py:{name}"))
    assert layout.policies["shared"].agents == ("ac_0", "ac_1", "bs_0")
