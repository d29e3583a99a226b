"""What the command does before, or without, starting Ray."""

import io
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
from rich.console import Console
from rich.text import Text

from harness import ConfigError, check
from harness.cli.display import Display, TimeEstimator
from harness.runs.summary import Summary, TrialSummary
from tests.support import FRAMEWORKS, ROOT, case, harness, made_up_result, write

HIDDEN = {"CUDA_VISIBLE_DEVICES": ""}


def test_check_prints_one_json_document(tmp_path):
    (tmp_path / "loud.py").write_text(
        "import os\nos.write(1, b'noise')\nfrom harness.envs.airnet import make"
    )
    path = write(tmp_path, {"env": {"source": "loud:make"}, "policies": "per_agent"})
    result = harness("check", path, "--json", "--set", "env.args.aircraft=1", env=HIDDEN)
    document = json.loads(result.stdout)
    assert (result.returncode, document["ok"], result.stderr) == (0, True, "noise")
    assert list(document["policies"]) == ["bs_0", "bs_1", "ac_0"]
    assert document["plan"]["choices"][0]["value"] == "CPU"


def test_a_bad_setting_exits_2_with_json_too(cli):
    result = cli("check", "--json", "--set", "training.lrr=1")
    assert result.returncode == 2
    assert json.loads(result.stdout) == {"ok": False, "error": result.stderr.strip()}


@pytest.mark.parametrize("setting", ["resources.gpu=required", "resources.env_runners=999"])
def test_what_the_hardware_lacks_exits_3_and_leaves_nothing(cli, tmp_path, setting):
    result = cli("train", "--set", setting, cwd=tmp_path, env=HIDDEN)
    assert result.returncode == 3
    assert "Fix: " in result.stderr
    assert "Traceback" not in result.stderr
    assert not list(tmp_path.iterdir())


def test_a_run_is_never_overwritten(cli, tmp_path):
    (tmp_path / "precious").write_text("results")
    result = cli("train", "--out", tmp_path)
    assert (result.returncode, [file.name for file in tmp_path.iterdir()]) == (2, ["precious"])
    assert "never overwritten" in result.stderr


def test_the_checkouts_script_suggests_a_command_that_can_be_typed(tmp_path):
    # A checkout of its own, as the real scripts/setup could reinstall the tests' environment.
    framework, run, scripts = FRAMEWORKS[0], tmp_path / "run", tmp_path / "scripts"
    scripts.mkdir()
    shutil.copy(ROOT / "scripts/harness", scripts)
    (scripts / "setup").write_text(f'#!/bin/sh\nln -s {shlex.quote(sys.prefix)} ".venv-$1"\n')
    (scripts / "setup").chmod(0o755)
    (run / "logs").mkdir(parents=True)
    (run / "experiment.yaml").touch()
    line, env = ["scripts/harness", "train", "--out", run], os.environ | {"FRAMEWORK": framework}
    result = subprocess.run(line, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert f"FRAMEWORK={framework} scripts/harness resume run" in result.stderr


def test_the_version_names_rays_too(cli):
    assert re.fullmatch(r"harness [\d.]+, on Ray 2\.61\.\d+\n", cli("--version").stdout)


@pytest.mark.parametrize("arguments", [["--help"], ["schema"], ["train", "--set", "nonsense=1"]])
def test_quick_answers_import_nothing_heavy(arguments):
    line = [sys.executable, "-X", "importtime", "-m", "harness", *arguments]
    log = subprocess.run(line, capture_output=True, text=True).stderr
    imported = {row.split("|")[-1].strip() for row in log.splitlines()}
    assert "typer" in imported
    assert not imported & {"ray", "tensorflow", "torch", "numpy"}


@pytest.mark.parametrize("path", sorted((ROOT / "configs").rglob("*.yaml")), ids=lambda p: p.stem)
def test_shipped_configs_pass_the_check(path):
    overrides = ["resources.gpu=none"]
    if path.stem == "tictactoe_rematch":
        with pytest.raises(ConfigError, match="runs/missing is no run"):
            check(path, overrides=["policies.champion.init_from=runs/missing"])
        overrides.append("policies.champion={agents: player_2, trainable: false}")
    if needed := re.match(r"# Needs the package ([\w-]+)", path.read_text()):
        pytest.importorskip({"box2d": "Box2D"}.get(needed[1], needed[1].replace("-", "_")))
    if path.stem == "pistonball":
        pytest.importorskip("supersuit")  # Python 3.13 goes without it.
    description = check(path, overrides=overrides)
    assert description["notes"] == []
    assert description["listening"] or all(p["agents"] for p in description["policies"].values())


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        (f"model.custom={case('tasks.py:Steady')}", "must be a subclass of RLlib's T"),
        (f"rllib.callbacks.callbacks_class={case('callbacks.py:NeverCalled')}", "never be called"),
    ],
)
def test_the_users_classes_are_checked_before_training(setting, expected):
    with pytest.raises(ConfigError, match=expected):
        check(overrides=[setting, "resources.gpu=none"])


@pytest.mark.parametrize(
    ("name", "sampler"), [("PerIteration", "columnar"), ("PerEpisode", "rllib")]
)
def test_auto_takes_rllibs_sampler_only_for_hooks_that_need_it(name, sampler):
    setting = f"rllib.callbacks.callbacks_class={case(f'callbacks.py:{name}')}"
    plan = check(overrides=[setting, "resources.gpu=none"])["plan"]
    assert plan["trials"]["trial_000"]["sampler"] == sampler


@pytest.mark.parametrize("missing", {"tensorflow", "torch"} - set(FRAMEWORKS))
def test_a_framework_that_is_not_installed_is_named(missing):
    with pytest.raises(ConfigError, match=f"its `{missing}` extra"):
        check(overrides=[f"framework={missing}"])


def test_a_folder_named_after_a_framework_does_not_pass_for_it(tmp_path, framework):
    other = {"torch": "tensorflow", "tensorflow": "torch"}[framework]
    (tmp_path / other).mkdir()
    program = f"import harness.backends, importlib.util as u; print(u.find_spec({other!r}))"
    result = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True
    )
    assert (result.stdout == "None\n") == (other not in FRAMEWORKS)


def test_time_left_covers_queued_trials_and_leaves_out_the_start():
    estimator = TimeEstimator(trials=3, at_once=1)
    assert estimator.seconds_left("a", 0.1, now=100) is None
    assert estimator.seconds_left("a", 0.3, now=120) == pytest.approx(70 + 2 * 100)


def test_a_terminal_gets_a_live_bar_with_the_time_left(tmp_path):
    screen = Console(file=io.StringIO(), force_terminal=True, width=160, _environ={"TERM": "xterm"})
    display = Display(SimpleNamespace(out=screen, err=screen, log_to=lambda path: None))
    display.on_plan(check(overrides=["resources.gpu=none"]), tmp_path, 1)
    trial = TrialSummary("trial_000", {"x": "[/b]"}, 0, "columnar", return_mean=1234.5)
    trial.score = 7
    result = made_up_result(gpu={"utilisation": 6, "memory_mib": 900})
    result.seconds["sampling"] = 3
    for trial.iterations in (1, 2):
        display.on_trial_update(trial, trial.iterations / 4, result)
    display.on_end(Summary("name", "PPO", "torch", "interrupted", [trial]), tmp_path)
    shown = screen.file.getvalue()
    assert "━" in shown
    assert "score 7, sampling 3.0 s, learning 1.0 s, GPU 6% 900 MiB, 0:00:00 left" in shown
    assert "x=[/b]" in shown
    assert re.search(r"Return +Score .*\n.* 1,234.5 +7 ", Text.from_ansi(shown).plain)
