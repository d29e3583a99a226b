"""The files around the code: the docs."""

import re

import pytest
import yaml
from jsonschema import Draft202012Validator

from harness import schema
from harness.config.yaml_io import parse
from harness.probing.probe import probe_env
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


def anchors(text):
    """The anchors that GitHub gives a page's headings. A repeated one gets -1, -2 and so on."""
    headings = re.findall(r"^#+ (.+)", re.sub(r"```.*?```", "", text, flags=re.S), re.M)
    names = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    return {
        f"{name}-{repeat}" if repeat else name
        for name in names
        for repeat in range(names.count(name))
    }


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_anchors_in_the_docs_point_to_headings(page):
    links = re.findall(r"\]\((?!http)([^)#]*)#([^)]*)\)", page.read_text())
    broken = [
        f"{path}#{anchor}"
        for path, anchor in links
        if anchor not in anchors((page.parent / (path or page.name)).read_text())
    ]
    assert broken == []


@pytest.mark.parametrize("name", ["Beacons", "BeaconArrays"])
def test_the_environments_in_the_docs_run(tmp_path, name):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/environments.md").read_text(), re.S)
    (tmp_path / "beacons.py").write_text("\n".join(blocks))
    layout = probe_env(experiment(f"{tmp_path}/beacons.py:{name}"))
    assert layout.policies["shared"].agents == ("ac_0", "ac_1", "bs_0")


EXAMPLES = [each.read_text() for each in sorted(ROOT.glob("configs/**/*.yaml"))]
EXAMPLES += [
    text for page in PAGES for text in re.findall(r"```yaml\n(.*?)```", page.read_text(), re.S)
]
EXAMPLES += ["policies: {few: {agents: [0, 1]}}\nmodel:\nserver: {episode_timeout: 5m}"]


@pytest.mark.parametrize("read", [yaml.safe_load, lambda text: parse(text, "")[0]])
def test_the_schema_takes_every_shipped_config_and_doc_example(read):
    validator = Draft202012Validator(schema())
    validator.check_schema(validator.schema)
    assert [error.message for text in EXAMPLES for error in validator.iter_errors(read(text))] == []


@pytest.mark.parametrize("text", ["stop: {time: soon}", "training: {gamma: 2}", "env: {sorce: a}"])
def test_the_schema_refuses_what_is_wrong(text):
    assert not Draft202012Validator(schema()).is_valid(yaml.safe_load(text))
