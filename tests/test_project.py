"""The files around the code: docs, Compose and locks."""

import os
import re
import subprocess

import pytest
import yaml

import harness
from harness.cli.app import app
from harness.envs.survey import survey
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
    layout = survey(experiment(f"{tmp_path}/beacons.py:{name}"))
    assert layout.policies["shared"].agents == ("ac_0", "ac_1", "bs_0")


def test_only_the_gpu_services_ask_for_a_gpu_and_ports_stay_on_loopback():
    services = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
    with_gpu = {name for name, service in services.items() if "deploy" in service}
    assert with_gpu == {"train", "train-torch", "worker"}
    assert all(services[name]["environment"]["HARNESS_GPU"] == "required" for name in with_gpu)
    assert [name for name, service in services.items() if "profiles" not in service] == ["train"]
    ports = [port for service in services.values() for port in service.get("ports", [])]
    assert ports and all(port.startswith("127.0.0.1:") for port in ports)


@pytest.mark.parametrize("name", [each.name for each in app.registered_commands] + ["tensorboard"])
def test_the_entrypoint_takes_a_command_over_a_program_of_its_name(tmp_path, name):
    (tmp_path / "runs").mkdir()
    for program in ("harness", name):
        (tmp_path / program).write_text(f'#!/bin/sh\necho {program} "$@"')
        (tmp_path / program).chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    line = [ROOT / "docker/entrypoint.sh", name, "x"]
    printed = subprocess.check_output(line, cwd=tmp_path, env=env, text=True)
    assert printed == ("tensorboard x\n" if name == "tensorboard" else f"harness {name} x\n")


def test_the_public_names_stay():
    released = {"train", "check", "schema", "Run", "resume", "doctor", "report"}
    released |= {"evaluate", "load_policy", "export", "serve", "import_experiment"}
    released |= {"HarnessError", "ConfigError", "HardwareError", "TrialError"}
    assert released == set(harness.__all__)
