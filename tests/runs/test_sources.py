"""What a run copies of the user's files, and how it reaches the rest."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from harness import ConfigError, check, evaluate, usercode
from harness.config import load
from harness.runs import source_files, sources
from harness.runs.data_paths import texts_in
from harness.runs.directory import RunDirectory
from tests.released.stored import STORED
from tests.support import FRAMEWORKS, write

HEAD = "from pathlib import Path\nfrom gymnasium.envs.classic_control import CartPoleEnv as Env\n"
HERE = f"{HEAD}HERE = Path(__file__).parent\n"


def files_in(folder):
    return {str(each.relative_to(folder)) for each in folder.rglob("*") if not each.is_dir()}


@pytest.fixture
def freeze(tmp_path):
    """Check a project with those files, and copy it into a run."""

    def freeze(files, source="env.py:Env", args=None):
        project = tmp_path / "project"
        for name, text in files.items():
            (project / name).parent.mkdir(parents=True, exist_ok=True)
            (project / name).write_text(text)
        path = write(project, {"env": {"source": source, "args": args}})
        check(path)
        study, run = load(path), RunDirectory.create("run", project / "runs/one")
        with run.held():
            moved = sources.copy(run.path, study.references(), texts_in(study.experiment))
        run.write_experiment(study.resolved(), moved)
        run.write_json("plan.json", {})
        usercode.forget_all_but(())
        return run.path

    yield freeze
    usercode.forget_all_but(())


def test_a_file_that_is_also_imported_from_the_working_directory_is_copied(
    freeze, tmp_path, monkeypatch
):
    monkeypatch.syspath_prepend(tmp_path / "project")
    run = freeze({"sims/env.py": HEAD + LATER + "import sims.env"}, "sims/env.py:Env")
    assert files_in(run / "source") == {"env.py", "sims/env.py"}


OTHERS = {"notes.txt": "", "other.py": "", "photos/a.png": "", ".env": "KEY=secret"}
LATER = "def later(n):\n    "


@pytest.mark.parametrize(
    ("code", "needed"),
    [
        (HEAD, {}),
        (HEAD + LATER + "import helper", {"helper.py": "from lib import a", "lib/a.py": ""}),
        (HERE + "(HERE / ('ma' + 'p')).read_text()", {"map": ""}),
        (HERE + LATER + "return HERE / 'my map.csv'", {"my map.csv": ""}),
        (HERE + LATER + "return HERE / f'level_{n}.npy'", {"level_1.npy": "", "level_2.npy": ""}),
        (HERE + LATER + "return HERE.glob('*.csv')", {"a.csv": ""}),
        (HERE + LATER + "return HERE / 'maps' / n", {"maps/a": "", "maps/deep/b": ""}),
        (HERE + "SCENE = HERE / 'a.xml'", {"a.xml": '<m file="meshes/x"/>', "meshes/x": ""}),
        (HERE + "(HERE / 'log.dat').open('a').close()", {}),
        (HERE + "STORE = HERE / 'store'", {"store/.zarray": "", "store/0.0": ""}),
        (HEAD + LATER + "import fast", {"fast.abi3.so": ""}),
        (HEAD + "import pack_x", {"pack_x/__init__.py": "", "pack_x/plugin.py": ""}),
    ],
    ids=[
        "plain",
        "late import",
        "opened",
        "named",
        "format",
        "glob",
        "folder",
        "scene",
        "output",
        "hidden",
        "compiled",
        "package",
    ],
)
def test_a_run_copies_what_its_code_may_read_and_nothing_else(freeze, code, needed):
    run = freeze({"env.py": code} | needed | OTHERS)
    assert files_in(run / "source") == {"env.py", *needed}
    assert sources.warnings(run) == []


@pytest.mark.parametrize(
    ("code", "needed"),
    [
        ("assert (HERE.parent / 'data/wage').read_text() == '2'", "data/wage"),
        ("(HERE.parent / ('da' + 'ta') / 'wage').read_text()", "data/wage"),
        ("import sys\nsys.path.append(str(HERE.parent))\nimport common_x", "common_x.py"),
    ],
    ids=["named", "opened", "code"],
)
def test_what_lies_above_the_code_keeps_its_place(freeze, tmp_path, monkeypatch, code, needed):
    monkeypatch.setattr("sys.path", list(sys.path))
    run = freeze({"envs/env.py": HERE + code, needed: "2"} | OTHERS, "envs/env.py:Env")
    assert files_in(run / "source") == {"envs/env.py", needed}
    moved = shutil.move(run, tmp_path / "moved")
    shutil.rmtree(tmp_path / "project")
    assert check(Path(moved, "experiment.yaml"))["env"].endswith("moved/source/envs/env.py:Env")


def test_a_large_file_is_read_from_the_original_and_named_when_it_is_gone(
    freeze, tmp_path, monkeypatch
):
    monkeypatch.setattr(source_files, "MAX_DATA_BYTES", 100)
    code = HERE + "assert (HERE / 'big').read_text() and (HERE / 'small').read_text()"
    run, big = freeze({"env.py": code, "big": "x" * 101, "small": "x"}), tmp_path / "project/big"
    assert list(json.loads((run / "source.json").read_text())["source"]["not_copied"]) == ["big"]
    assert "is read from there, and does not travel" in sources.warnings(run)[0]
    check(run / "experiment.yaml")
    assert files_in(run / "source") == {"env.py", "small"}

    big.write_text("y" * 200)
    assert sources.warnings(run) == [
        f"{big} has changed since the run started, and is read as it is."
    ]
    big.rename(tmp_path / "elsewhere")
    usercode.forget_all_but(())
    with pytest.raises(ConfigError, match=f"{big} is missing.*link it to {run}/source/big"):
        check(run / "experiment.yaml")
    (run / "source/big").symlink_to(tmp_path / "elsewhere")
    check(run / "experiment.yaml")
    assert (sources.warnings(run), (run / "source/big").is_symlink()) == ([], True)


def test_a_hidden_file_is_never_copied(freeze):
    run = freeze({"env.py": HERE + "(HERE / '.env').read_text()"} | OTHERS)
    assert files_in(run / "source") == {"env.py"}
    check(run / "experiment.yaml")


def test_a_run_from_another_runs_settings_refers_to_the_first_original(freeze, tmp_path):
    first = freeze({"env.py": HERE + "(HERE / '.env').read_text()"} | OTHERS)
    study, second = load(first / "experiment.yaml"), tmp_path / "second"
    second.mkdir()
    with sources.in_use(study.references()):
        sources.copy(second, study.references(), [])
    assert sources.warnings(second) == sources.warnings(first) != []


def test_modules_from_elsewhere_are_copied_or_warned_of(freeze, tmp_path, monkeypatch):
    (lab := tmp_path / "lab").mkdir()
    for name, code in {
        "plain_x": "import deeper_x",
        "deeper_x": "",
        "rooted_x": "__file__",
    }.items():
        (lab / f"{name}.py").write_text(code)
    monkeypatch.syspath_prepend(lab)
    run = freeze({"env.py": HEAD + "import plain_x, rooted_x"})
    assert files_in(run / "source") == {"env.py", "plain_x.py", "deeper_x.py"}
    (warning,) = sources.warnings(run)
    assert warning.startswith(f"{lab}/rooted_x.py is imported from there")


def test_what_pip_installed_on_pythonpath_is_a_package_like_any_other(
    freeze, tmp_path, monkeypatch
):
    for name, text in {
        "wheel_x/__init__.py": "__file__",
        "single_x.py": "",
        "own_x.py": "",
        "wheel_x-1.dist-info/RECORD": "wheel_x/__init__.py,,\nsingle_x.py,,\n../../bin/x,,\n",
    }.items():
        (tmp_path / "lab" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "lab" / name).write_text(text)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}/absent::{tmp_path}/lab/")
    monkeypatch.syspath_prepend(tmp_path / "lab")
    run = freeze({"env.py": HEAD + "import wheel_x, single_x, own_x"})
    assert files_in(run / "source") == {"env.py", "own_x.py"}
    assert sources.warnings(run) == []


def test_links_serve_what_was_not_foreseen_and_last_as_long_as_any_user(freeze, tmp_path):
    run = freeze({"env.py": HERE + "MAPS = HERE / 'maps'", "maps/a": ""} | OTHERS)
    (tmp_path / "project/maps/added").touch()
    with sources.linked(run):
        with sources.linked(run):
            pass
        assert (run / "source/photos/a.png").exists()
        assert not (run / "source/maps/added").exists() and not (run / "source/runs").exists()
    assert files_in(run / "source") == {"env.py", "maps/a"}


def test_the_copy_wins_over_originals_in_the_working_directory(freeze, tmp_path, monkeypatch):
    run = freeze({"env.py": HEAD + "from wage_x import WAGE", "wage_x.py": "WAGE = 1"})
    (tmp_path / "project/wage_x.py").write_text("WAGE = 1000")
    monkeypatch.syspath_prepend(tmp_path / "project")
    assert usercode.load(f"{run}/source/env.py:WAGE", "env.source") == 1


@pytest.mark.parametrize(
    ("source", "code"),
    [
        ("mine_a", HEAD + "parallel_env = Env"),
        (
            "mine_b:MineB-v0",
            "import gymnasium\n"
            "gymnasium.register('MineB-v0', 'gymnasium.envs.classic_control:CartPoleEnv')",
        ),
    ],
    ids=["PettingZoo module", "Gymnasium id"],
)
def test_modules_of_the_working_directory_are_copied(freeze, tmp_path, monkeypatch, source, code):
    (project := tmp_path / "project").mkdir()
    monkeypatch.chdir(project)
    monkeypatch.syspath_prepend(project)
    name = f"{source.partition(':')[0]}.py"
    run = freeze({name: code}, source)
    (project / name).unlink()
    assert check(run / "experiment.yaml")["env"].startswith(f"{run}/source/{name}:")


def test_a_run_that_copied_only_code_looks_beside_the_original(tmp_path):
    run = shutil.copytree(STORED / "format-1" / FRAMEWORKS[0], tmp_path / "run")
    with (run / "source/coin.py").open("a") as code:
        code.write("\nopen(__file__.replace('coin.py', 'odds.txt')).close()\n")
    with pytest.raises(ConfigError, match=f"(?s)odds.txt.*copy or link it into {run}/source"):
        evaluate(run, episodes=1)
    (home := tmp_path / "home").mkdir()
    (home / "odds.txt").touch()
    plan = json.loads((run / "plan.json").read_text())
    (run / "plan.json").write_text(json.dumps(plan | {"env": f"{home}/coin.py:Coin"}))
    assert evaluate(run, episodes=1)["return_mean"] == 10
    assert files_in(run / "source") == {"coin.py"}
