"""Compose, the entrypoint and the host's scripts. scripts/container-check builds the images."""

import os
import shutil
import subprocess
import sys

import pytest
import yaml

from harness.cli.app import app
from tests.support import ROOT

SERVICES = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]


def test_only_the_gpu_services_ask_for_a_gpu_and_ports_stay_on_loopback():
    with_gpu = {name for name, service in SERVICES.items() if "deploy" in service}
    assert with_gpu == {"train", "train-torch", "worker"}
    assert all(SERVICES[name]["environment"]["HARNESS_GPU"] == "required" for name in with_gpu)
    assert [name for name, service in SERVICES.items() if "profiles" not in service] == ["train"]
    ports = [port for service in SERVICES.values() for port in service.get("ports", [])]
    assert ports and all(port.startswith("127.0.0.1:") for port in ports)


def test_every_service_builds_its_image_and_training_keeps_kernels_and_credentials():
    assert {service["pull_policy"] for service in SERVICES.values()} == {"build"}
    wanted = {"WANDB_BASE_URL", "WANDB_MODE", "MLFLOW_TRACKING_PASSWORD", "MLFLOW_TRACKING_TOKEN"}
    for name in ("train", "train-torch", "train-cpu", "train-torch-cpu"):
        assert wanted <= set(SERVICES[name]["environment"])
        assert "kernels:/var/cache/harness" in SERVICES[name]["volumes"]
        assert SERVICES[name]["environment"]["XDG_STATE_HOME"].startswith("/var/cache/harness/")
        assert ".:/checkout:ro" in SERVICES[name]["volumes"]
        assert SERVICES[name]["build"]["target"] == ("torch" if "torch" in name else "tensorflow")


def test_the_locked_cudnn_has_kernels_for_the_gtx_10_series():
    assert "nvidia-cudnn-cu12==9.10." in (ROOT / "requirements/tensorflow-cuda.txt").read_text()


def program(folder, name, text):
    (folder / name).write_text(f"#!/bin/sh\n{text}\n")
    (folder / name).chmod(0o755)


@pytest.mark.parametrize("name", [each.name for each in app.registered_commands] + ["tensorboard"])
def test_the_entrypoint_takes_a_command_over_a_program_of_its_name(tmp_path, name):
    (tmp_path / "runs").mkdir()
    for each in ("harness", name):
        program(tmp_path, each, f'echo {each} "$@"')
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    line = [ROOT / "docker/entrypoint.sh", name, "x"]
    printed = subprocess.check_output(line, cwd=tmp_path, env=env, text=True)
    assert printed == ("tensorboard x\n" if name == "tensorboard" else f"harness {name} x\n")


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can map user ids")
@pytest.mark.parametrize(
    ("owner", "id_map", "fix"),
    [
        (4321, None, r"printf '\nHOST_UID=4321\nHOST_GID=4321\n' >> .env"),
        (0, None, "sudo chown"),
        (4321, "0 4321 1\n1 100000 2000", r"printf '\nHOST_UID=0\nHOST_GID=0\n' >> .env"),
        (4321, "0 100000 2000", "chmod a+rwx runs"),
    ],
    ids=["another user's", "root's", "rootless", "remapped"],
)
def test_the_entrypoint_gives_the_owner_of_runs_as_the_container_sees_it(
    tmp_path, owner, id_map, fix
):
    (tmp_path / "runs").mkdir(0o755)
    os.chown(tmp_path / "runs", owner, owner)
    tmp_path.chmod(0o755)
    # It waits for its ids to be mapped, and then becomes the image's user.
    child = (
        "import ctypes, os, sys; script = open(sys.argv[1]).read()\n"
        f"assert {not id_map} or not ctypes.CDLL(None).unshare(0x10000000)\n"
        "print(flush=True); input(); os.setgid(1000); os.setuid(1000)\n"
        "os.execv('/bin/bash', ['bash', '-c', script])"
    )
    line = [sys.executable, "-c", child, ROOT / "docker/entrypoint.sh"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(line, cwd=tmp_path, text=True, **pipes) as process:
        if not process.stdout.readline():
            pytest.skip("this machine allows no user namespace")
        for name in ("uid_map", "gid_map") if id_map else ():
            with open(f"/proc/{process.pid}/{name}", "w") as file:
                file.write(id_map)
        stderr = process.communicate("\n")[1]
    assert process.returncode == 2 and fix in stderr, stderr


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (
            b"\xef\xbb\xbflibfoo1.2-dev\r\n\r\n# no\r\n g++ bc=1.0-3 # why",
            "libfoo1.2-dev\ng++\nbc=1.0-3\n",
        ),
        (b"# nothing\n", ""),
        ("bc".encode("utf-16"), "is not UTF-8"),
        (b"bc\n--force-yes", "apt.txt:2: '--force-yes' is not the name"),
        (b"bc, jq", "apt.txt:1: 'bc,' is not the name"),
    ],
)
def test_the_users_debian_packages_are_read_or_the_line_is_named(tmp_path, content, expected):
    (tmp_path / "apt.txt").write_bytes(content)
    line = [sys.executable, ROOT / "docker/apt_packages.py", tmp_path / "apt.txt"]
    result = subprocess.run(line, capture_output=True, text=True)
    assert expected in result.stderr if " not " in expected else result.stdout == expected
    assert result.returncode == (" not " in expected)


@pytest.fixture
def bare_host(tmp_path):
    """Runs a script in a new checkout, on a machine whose `python3` is too old."""
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    (tools := tmp_path / "bin").mkdir()
    for name in ("bash", "cat", "dirname", "flock", "grep", "timeout"):
        (tools / name).symlink_to(shutil.which(name))
    program(tools, "python3", "exit 1")

    def run(*line, **env):
        env |= {"PATH": str(tools), "HOME": str(tmp_path)}
        return subprocess.run(line, cwd=tmp_path, env=env, capture_output=True, text=True)

    return run


def test_setup_finds_another_python_or_says_how_to_get_one(bare_host, tmp_path):
    result = bare_host("scripts/setup", "torch")
    assert result.returncode == 2 and "uv python install 3.12" in result.stderr
    (tmp_path / ".local/bin").mkdir(parents=True)
    without_venv = 'case "$2" in *ensurepip*) exit 1;; *print*) echo python3.12-venv;; esac'
    program(tmp_path / ".local/bin", "python3.12", without_venv)
    result = bare_host("scripts/setup", "torch")
    assert result.returncode == 2 and "sudo apt install python3.12-venv" in result.stderr


def test_setup_says_what_it_downloads_and_shows_the_installers_progress(bare_host, tmp_path):
    shutil.copytree(ROOT / "requirements", tmp_path / "requirements")
    (tmp_path / "pyproject.toml").touch()
    (tmp_path / "bin/sha256sum").symlink_to(shutil.which("sha256sum"))
    (tools := tmp_path / ".venv-torch/bin").mkdir(parents=True)
    program(tools, "uv", 'echo "Downloading: $*" >&2')
    first, again = (bare_host("scripts/setup", "torch", "dev") for _ in range(2))
    assert "up to 3510 MB" in first.stderr and first.stderr.count("Downloading") == 1
    assert "--quiet" not in first.stderr and (first.returncode, first.stdout) == (0, "")
    assert (again.returncode, again.stderr) == (0, "")


def test_the_doctor_needs_no_python_and_installs_no_framework(bare_host, tmp_path):
    if not (docker := shutil.which("docker")):
        pytest.skip("there is no Docker client")
    (tmp_path / "bin/docker").symlink_to(docker)
    result = bare_host("scripts/harness", "doctor", DOCKER_HOST=f"unix://{tmp_path}/none.sock")
    assert result.returncode == 3 and "The Docker engine does not answer" in result.stdout
    assert not list(tmp_path.glob(".venv*"))
