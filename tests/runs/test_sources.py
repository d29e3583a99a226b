"""What a run keeps of the user's files, and what it does when they change."""

import inspect
import json
import os
import pickle
import shutil
import subprocess
import sys
from contextlib import closing

import pytest

from harness import ConfigError, check, evaluate, redaction, usercode
from harness.config import load
from harness.envs.schedule import EnvSchedule
from harness.runs import task
from harness.runs.directory import RunDirectory
from harness.runs.files import kept as kept_files
from harness.runs.files import sources
from tests.released.stored import STORED
from tests.support import FRAMEWORKS, write

ENV = """
import glob, io, os, subprocess
from pathlib import Path
import numpy as np
from gymnasium import Env as Base, spaces
HERE = Path(__file__).parent

def natively(path):
    return subprocess.check_output('cat "$F"', shell=True, env={{"F": str(path)}})

class Env(Base):
    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)
    def __init__(self, **args):
        self.args = args
    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {{}}
    def step(self, action):
        return np.zeros(1, np.float32), float(self.pay(**self.args)), True, False, {{}}
    def pay(self, file=None, **others):
        {}
"""
OTHERS = {"notes.txt": "", "other.py": "", "photos/a.png": "", ".env": "KEY=secret"}


def files_in(folder):
    return {str(each.relative_to(folder)) for each in folder.rglob("*") if not each.is_dir()}


def pay_of(experiment):
    with (
        usercode.user_code_errors("It raised."),
        closing(EnvSchedule(experiment).make(0, 0)) as adapter,
    ):
        return adapter.env.step(0)[1]


def pay(run, *overrides):
    """The reward that a later command gets, and what it says."""
    usercode.forget_all_but(())
    study = load(run / "experiment.yaml", overrides)
    with sources.in_use(study.experiment, run, overrides) as notes:
        return pay_of(study.experiment), notes


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path / "project"
    usercode.forget_all_but(())


def put(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def start(study, out, *, is_late=False):
    """Step the environment before the run is made, as the checks do, or after, as a trial does."""
    usercode.forget_all_but(())
    with sources.for_training(study):
        if not is_late:
            pay_of(study.experiment)
        run = RunDirectory.create("run", out)
        moved = sources.copy(run.path, study)
        run.write_experiment(study.resolved(), moved)
        for name in ("plan.json", "summary.json"):
            run.write_json(name, {})
        usercode.forget_all_but(())
        if is_late:
            pay_of(sources.relocated(study.experiment, moved, run.path))
    return run.path


@pytest.fixture
def freeze(project):
    def freeze(code, files, *, args=None, at="env.py", is_late=False, **settings):
        put(project, files | {at: ENV.format(code)})
        path = write(project, {"env": {"source": f"{at}:Env", "args": args}} | settings)
        return start(load(path), project.parent / "run", is_late=is_late)

    return freeze


READERS = {
    "relative": ("return open('price').read()", "price"),
    "beside the code": ("return (HERE / 'price').read_text()", "price"),
    "if it exists": ("return open('price').read() if os.path.exists('price') else 0", "price"),
    "loadtxt": ("return np.loadtxt('data/price')", "data/price"),
    "fromfile": ("return np.fromfile('price', sep=' ')[0]", "price"),
    "descriptor": ("return os.read(os.open('price', os.O_RDONLY), 9)", "price"),
    "keyword": ("return io.open(file='price').read()", "price"),
    "walked": ("return next((HERE / 'data').rglob('pr*')).read_text()", "data/deep/price"),
    "listed": ("return sum(int(open(e).read()) for e in glob.glob('data/*'))", "data/price"),
    "argument": ("return open(file).read()", "price.txt"),
    "native argument": ("return natively(file)", "price.txt"),
    "above the code": ("return (HERE.parent / 'price').read_text()", "../price"),
    "import": ("from lib_x import price; return price.P", "lib_x/price.py"),
    "import by name": ("return __import__('pri' + 'ce_x').P", "price_x.py"),
    "import by path": (
        "import importlib.util as u; s = u.spec_from_file_location('p', HERE / 'p.py'); "
        "s.loader.exec_module(m := u.module_from_spec(s)); return m.P",
        "p.py",
    ),
}


@pytest.mark.parametrize("is_late", [False, True], ids=["checked", "late"])
@pytest.mark.parametrize(("code", "name"), READERS.values(), ids=READERS)
def test_a_run_gets_what_it_trained_on_after_an_edit_and_after_a_move(
    freeze, project, monkeypatch, code, name, is_late
):
    form, args = (
        "P = {}" if name.endswith(".py") else "{}",
        {"file": name} if "." in name[2:] else {},
    )
    run = freeze(code, {name: form.format(2)} | OTHERS, args=args, is_late=is_late)
    assert {os.path.basename(each) for each in files_in(run / "source")} == {
        "env.py",
        os.path.basename(name),
    }
    put(project, {name: form.format(100), "env.py": "broken"})
    assert pay(run)[0] == 2

    (project / name).unlink()
    (elsewhere := project.parent / "a/b").mkdir(parents=True)
    monkeypatch.chdir(elsewhere)
    shutil.rmtree(project)
    assert pay(shutil.move(run, elsewhere / "moved")) == (2, [])


def test_a_changed_file_is_named_and_taken_when_it_is_named_again(freeze, project):
    run = freeze(
        "return int(open('a').read()) + int(open(file).read())",
        {"a": "1", "b.txt": "2"},
        args={"file": "b.txt"},
    )
    put(project, {"a": "10", "b.txt": "20"})
    reward, (note,) = pay(run)
    assert reward == 3 and f"{project}/" in note and "has changed" in note
    before = load(run / "experiment.yaml").experiment
    for assignment, reward, changed in [
        ("include=a", 12, ["a"]),
        ("env.args.file=b.txt", 21, ["b.txt"]),
        ("env.source=env.py:Env", 30, ["a", "b.txt"]),
    ]:
        assert pay(run, assignment)[0] == reward
        after = load(run / "experiment.yaml", [assignment])
        assert sorted(task.changed_data(run, before, after)) == changed


@pytest.mark.parametrize("is_late", [False, True], ids=["checked", "late"])
def test_a_file_that_is_added_to_a_listed_folder_is_not_seen(freeze, project, is_late):
    code = "return len(os.listdir('maps')) + len(list((HERE / 'maps').glob('*')))"
    run = freeze(code, {"maps/a": ""}, is_late=is_late)
    study = load(run / "experiment.yaml")
    put(project, {"maps/b": ""})
    with sources.for_training(study):
        assert pay_of(study.experiment) == 2
        sources.copy(run, study)
        (project / "maps/c").hardlink_to(project / "maps/b")
        assert pay_of(study.experiment) == 2
    assert pay(run)[0] == 2


def test_a_baseline_that_is_added_later_does_not_change_the_environment(freeze, project):
    run = freeze("import price_y; return price_y.P", {"price_y.py": "P = 2"})
    put(project, {"price_y.py": "P = 100", "rule.py": "import price_y\nrule = print"})
    study = load(run / "experiment.yaml", ["baselines.rule=rule.py:rule"])
    with sources.for_training(study):
        run_folder = RunDirectory(run)
        run_folder.write_experiment(study.resolved(), moved := sources.copy(run, study))
    with sources.in_use(experiment := load(run / "experiment.yaml").experiment):
        usercode.load(str(run / moved[f"{project}/rule.py:rule"]), "baselines.rule")
        assert pay_of(experiment) == 2


@pytest.mark.parametrize(
    ("code", "name", "settings"),
    [
        ("return natively('net.xml')", "net.xml", {"include": ["*.xml"]}),
        ("return natively(HERE / file)", "../project/net", {"args": {"file": "net"}}),
        ("return subprocess.check_output(['cat', 'net'])", "net", {}),
        ("return open('.net').read()", ".net", {}),
        ("return open('large').read()", "large", {}),
    ],
    ids=["include", "plain name", "program", "hidden", "large"],
)
def test_a_changed_file_that_the_run_cannot_replace_is_refused(
    freeze, project, monkeypatch, code, name, settings
):
    monkeypatch.setattr(kept_files, "MAX_BYTES", 0 if name == "large" else 10_000)
    run, path = freeze(code, {name: "2"}, **settings), (project / name).resolve()
    path.write_text("2")
    assert pay(run) == (2, [])
    path.write_text("3")
    with pytest.raises(ConfigError, match=f"{path} has changed.*--set include={path}"):
        pay(run)
    assert pay(run, f"include={path}")[0] == 3


def test_an_included_file_travels_and_one_that_does_not_exist_is_refused(freeze, project):
    run = freeze("return natively(HERE / 'a/net.xml')", {"a/net.xml": "2"}, include="a")
    with pytest.raises(ConfigError, match=f"include has {project}/b/\\*.xml, and there is no such"):
        check(project / "experiment.yaml", overrides=["include=b/*.xml"])
    shutil.rmtree(project / "a")
    assert pay(run)[0] == 2


def test_watching_leaves_the_functions_and_odd_arguments_as_they_are(freeze):
    code = "import pickle; return len(pickle.loads(pickle.dumps(os.listdir))(HERE / 'a'))"
    run = freeze(code, {"a/b": ""}, args={"text": "x." * 500, "url": "http://a/b", "root": "/"})
    assert (files_in(run / "source"), pay(run)) == ({"env.py", "a/b"}, (1, []))
    assert inspect.isbuiltin(open) and inspect.isbuiltin(os.stat)


def test_an_error_about_no_file_gets_no_advice_about_files(freeze):
    run = freeze("return 1 / others['by']", {}, args={"by": 1, "url": "/v1/step"})
    with pytest.raises(ConfigError, match=r"ZeroDivisionError: division by zero$"):
        pay(run, "env.args.by=0")


def test_native_code_finds_what_the_run_has_not_seen(freeze):
    run = freeze("return natively(HERE / 'net')", {"net": "2"})
    assert (files_in(run / "source"), pay(run)) == ({"env.py"}, (2, []))


@pytest.mark.parametrize("is_late", [False, True], ids=["checked", "late"])
@pytest.mark.parametrize(
    "writing",
    [
        "open(file, 'w').write(str(n))",
        "open('draft', 'w').write(str(n)); os.replace('draft', file)",
        "os.system(f'sleep 0.02; echo {n} > {file}')",
    ],
    ids=["open", "replace", "native"],
)
def test_a_file_that_the_simulator_writes_is_no_input(freeze, writing, is_late):
    is_late = is_late and "system" not in writing  # Only the checks can tell native writes.
    code = f"n = int(open(file).read()) + 1; {writing}; return n"
    run = freeze(code, {"count.txt": "0"}, args={"file": "count.txt"}, is_late=is_late)
    assert [pay(run), pay(run)] == [(2, []), (3, [])]


WORKING = {
    "state": "a = int(open('n').read()); shell(f'echo {a + 1} > $X'); "
    "return int(open('n').read()) - a",
    "output folder": "a = len(os.listdir('out')); shell(f'touch out/{a}.res'); "
    "return len(os.listdir('out')) - a",
    "written folder": "a = len(os.listdir('out')); open(f'out/{a}.res', 'w').close(); "
    "return len(os.listdir('out')) - a",
    "deleted": "os.listdir('out'); shell('rm -f out/$X'); return os.listdir('out') == ['old']",
    "removed": "os.listdir('out'); __import__('shutil').rmtree('out'); os.mkdir('out'); "
    "return not (os.listdir('out') or os.path.exists('out/n'))",
    "awaited": "a = os.path.exists('done'); shell('touch done'); return os.path.exists('done')",
    "above a link": "return open('link/../n').read()",
    "flags": "a = int(open('n').read()); os.write(os.open('n', flags=os.O_WRONLY), b'%d' % (a + 1))"
    "; return int(natively('n')) - a",
    "updated": "a = int(open('n').read()); open('n', 'r+').write(str(a + 1)); "
    "return int(open('n').read()) - a",
    "name": "return open('n').name == 'n' and isinstance(open('n', 'rb', 0), io.FileIO)",
}


@pytest.mark.parametrize("code", WORKING.values(), ids=WORKING)
def test_a_simulator_sees_its_own_changes(project, code):
    shell = "shell = lambda line: os.system(f'X=n; sleep 0.02; {line}'); "
    put(project, {"env.py": ENV.format(shell + code), "n": "5", "out/n": "", "out/old": ""})
    put(project, {"deep/n": "1", "deep/er/a": ""})
    (project / "link").symlink_to("deep/er")
    study, run = (
        load(write(project, {"env": {"source": "env.py:Env"}})),
        RunDirectory.create("", None),
    )
    with sources.for_training(study):
        run.write_experiment(study.resolved(), sources.copy(run.path, study))
        run.write_json("plan.json", {})
        assert [pay_of(study.experiment), pay_of(study.experiment)] == [1, 1]
        list(sources.free_native_outputs())
    assert [pay(run.path), pay(run.path)] == [(1, []), (1, [])]


@pytest.mark.parametrize("is_late", [False, True], ids=["checked", "late"])
@pytest.mark.parametrize("folder", [".", "days"])
def test_a_folder_that_is_written_to_keeps_its_other_names(freeze, project, folder, is_late):
    code = (
        "os.listdir(); "
        f"os.makedirs(d := HERE / '{folder}', exist_ok=True); n = len(list(d.glob('day*.txt'))); "
        "(d / 'log.txt').write_text(''); return n"
    )
    run = freeze(code, {f"{folder}/day1.txt": ""}, is_late=is_late)
    put(project, {f"{folder}/day2.txt": ""})
    assert pay(run)[0] == 1


EDITS = {
    "memmap": ("return np.memmap('a')[0] - 48", "a"),
    "FileIO": ("return io.FileIO('a').read()", "a"),
    "shell": ("return os.popen('cat <a|cat').read()", "a"),
    "system": ("return os.system('exit $(cat a)') >> 8", "a"),
    "cwd": ("return subprocess.check_output(['cat', 'a'], cwd='in')", "in/a"),
    "read and handed": ("open('a').close(); return os.popen('cat a').read()", "a"),
    "sqlite": (
        "import sqlite3; sqlite3.connect('file:a?mode=ro', uri=True).close(); return 2",
        "a",
    ),
    "token": ("return open('token.csv').read()", "token.csv"),
    "env": ("return open('maze.env').read()", "maze.env"),
    "cache": ("return open('.cache/sim/a').read()", ".cache/sim/a"),
    "size": ("open('a').close(); return 2 * os.path.getsize('a')", "a"),
    "looked for": ("return os.path.exists('a') and natively('a')", "a"),
}


@pytest.mark.parametrize(("code", "name"), EDITS.values(), ids=EDITS)
def test_an_edit_gives_the_trained_result_or_is_refused(freeze, project, code, name):
    run = freeze(code, {name: "2"})
    assert pay(run) == (2, [])
    put(project, {name: "33"})
    try:
        reward, (said,) = pay(run)
    except ConfigError as error:
        reward, said = 2, str(error)
    assert reward == 2 and said.startswith(f"{project / name} has changed")


def test_a_flag_an_override_and_a_link_stay_as_they_were(freeze, project):
    put(project, {"v1/a": "1", "v2/a": "5"})
    (link := project / "now").symlink_to("v1")
    code = (
        "return os.path.exists('flag') * os.access('flag', os.R_OK) + os.path.exists('override') + "
    )
    run = freeze(code + "int((Path('now').resolve() / 'a').read_text())", {"flag": ""})
    (project / "flag").unlink()
    assert pay(run) == (2, [])
    put(project, {"override": ""})
    with pytest.raises(ConfigError, match=r"override has changed.*did not exist"):
        pay(run)
    assert pay(run, "include=override")[0] == 3
    (project / "override").unlink()
    link.unlink()
    link.symlink_to("v2")
    with pytest.raises(ConfigError, match=f"now/ has changed.*led to {project}/v1"):
        pay(run)


def test_a_native_output_that_an_argument_names_is_free_from_the_next_checkpoint(project):
    put(project, {"env.py": ENV.format("return file == 'results.db'"), "results.db": "old"})
    settings = {"env": {"source": "env.py:Env", "args": {"file": "results.db"}}}
    study, run = load(write(project, settings)), RunDirectory.create("", None)
    with sources.for_training(study):
        run.write_experiment(study.resolved(), sources.copy(run.path, study))
        run.write_json("plan.json", {})
        os.system("F=results; sleep 0.02; echo new > $F.db")
        (warning,) = sources.free_native_outputs(is_over=False)
        assert "results.db changed" in warning and not list(sources.free_native_outputs())
    assert pay(run.path) == (1, [])


def test_an_edited_copy_and_a_changed_variable_are_refused(freeze, monkeypatch):
    run = freeze("return int(open('a').read()) * others['k']", {"a": "2"}, args={"k": "${K:-1}"})
    described = task.describe(load(run / "experiment.yaml").experiment)
    RunDirectory(run).write_json("plan.json", {"task": described})
    monkeypatch.setenv("K", "100")
    with pytest.raises(ConfigError, match=r"env\.args\.k is .* was 1 in training"):
        pay(run)
    assert pay(run, "env.args.k=3")[0] == 6
    put(run, {"source/a": "7"})
    with pytest.raises(ConfigError, match=f"{run}/source/a has changed"):
        pay(run, "env.args.k=3")


def test_a_large_file_is_named_when_it_is_gone(freeze, project, monkeypatch):
    monkeypatch.setattr(kept_files, "MAX_BYTES", 2000)
    run = freeze("return len((HERE / 'big').read_text())", {"big": "x" * 2001})
    assert files_in(run / "source") == {"env.py"}
    moved = (project / "big").rename(project.parent / "moved")
    with pytest.raises(ConfigError, match=f"{project}/big is missing.*link it to {run}/source/big"):
        pay(run)
    (run / "source/big").symlink_to(moved)
    assert pay(run) == (2001, [])
    moved.write_text("y")
    with pytest.raises(ConfigError, match="big has changed"):
        pay(run)


def test_a_listed_folder_that_has_lost_a_large_file_is_refused(freeze, project, monkeypatch):
    monkeypatch.setattr(kept_files, "MAX_BYTES", 2000)
    run = freeze("return len(glob.glob('maps/*'))", {"maps/a": "", "maps/big": "x" * 2001})
    (project / "maps/a").unlink()
    assert pay(run) == (2, [])
    (project / "maps/big").unlink()
    with pytest.raises(ConfigError, match=f"maps/big is missing.*link it to {run}/source/maps/big"):
        pay(run)


def test_new_code_keeps_the_included_files(freeze, project):
    run = freeze("return natively('net')", {"net": "2"}, include="net")
    study = load(run / "experiment.yaml", ["env.source=env.py:Env"])
    with sources.for_training(study):
        RunDirectory(run).write_experiment(study.resolved(), sources.copy(run, study))
    put(project, {"net": "3"})
    with pytest.raises(ConfigError, match="net has changed"):
        pay(run)


def test_no_credentials_are_copied_and_a_copy_keeps_its_mode(freeze, project):
    private = {".env": "MADEUP", "credentials.json": "MADEUP", "conf/id_rsa": "MADEUP"}
    private |= {"login": "MADEUP", "db.ini": "password = MADEUP\n"}
    put(project, {"conf/size": "2", "conf/.netrc": "MADEUP", "conf/keys.txt": "key: red door"})
    (project / "conf/size").chmod(0o640)
    put(project, {"conf/wandb": "MADEUP"})
    (project / "conf/wandb").chmod(0o600)
    code = f"[(HERE / e).read_text() for e in {list(private)}]; return open('conf/size').read()"
    run = freeze(code, private, args={"token_file": "login"}, include=["conf"])
    assert files_in(run / "source") == {"env.py", "conf/size", "conf/keys.txt"}
    assert (run / "source/conf/size").stat().st_mode & 0o777 == 0o640
    put(project, {".env": "NEW", "credentials.json": "NEW", "login": "NEW"})
    assert pay(run) == (2, [])


def test_credentials_that_the_code_reads_are_blanked(freeze, project):
    put(project, {"auth.txt": "madeup-in-a-file\n"})
    (project / "auth.txt").chmod(0o600)
    freeze("return len(open('auth.txt').read())", {})
    assert "madeup" not in redaction.blanked("refused madeup-in-a-file")


def test_a_run_from_another_runs_settings_has_its_files(freeze, project):
    first = freeze("(HERE / '.env').read_text(); return open('a').read()", {"a": "2"} | OTHERS)
    put(project, {"a": "100", "env.py": "broken"})
    second = start(load(first / "experiment.yaml"), project.parent / "second")
    shutil.rmtree(first)
    assert (files_in(second / "source"), pay(second)[0]) == ({"env.py", "a"}, 2)


def test_modules_from_elsewhere_are_kept_and_installed_ones_are_not(freeze, tmp_path, monkeypatch):
    put(
        tmp_path / "lab",
        {
            "wheel_x/__init__.py": "",
            "wheel_x-1.dist-info/RECORD": "wheel_x/__init__.py,,\n../../bin/x,,\n",
            "own_x.py": "P = int(open(__file__[:-3] + '.txt').read())",
            "own_x.txt": "2",
        },
    )
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}/absent::{tmp_path}/lab/")
    monkeypatch.syspath_prepend(tmp_path / "lab")
    run = freeze("import own_x; return own_x.P", {"unused.py": "import wheel_x"}, at="sims/env.py")
    lab = f"_elsewhere{tmp_path}/lab"
    assert files_in(run / "source") == {"env.py", f"{lab}/own_x.py", f"{lab}/own_x.txt"}
    del sys.modules["own_x"]
    put(tmp_path / "lab", {"own_x.py": "P = 100"})
    assert pay(run)[0] == 2
    sys.path.remove(str(tmp_path / "lab"))
    shutil.rmtree(tmp_path / "lab")
    assert pay(run)[0] == 2


def test_a_worker_of_a_cluster_needs_only_what_is_shipped(freeze, project, monkeypatch):
    run = freeze("return open('price').read()", {"price": "2"}, args={"password": "MADEUP"})
    (shipped := project.parent / "shipped").mkdir()
    sources.ship(run, shipped)
    experiment = load(run / "experiment.yaml").experiment
    inputs = pickle.dumps(sources.inputs(experiment, project / "absent", shipped))
    shutil.rmtree(project)
    script = (
        "import pickle, sys; pickle.load(sys.stdin.buffer)\n"
        "from harness import usercode; from harness.runs.files import sources\n"
        f"print(sources.arguments({experiment.env.args}), open('price').read())"
    )
    put(project.parent, {"worker.py": script})
    done = subprocess.run(
        [sys.executable, project.parent / "worker.py"],
        input=inputs,
        cwd=shipped,
        capture_output=True,
    )
    assert done.stdout == b"{'password': 'MADEUP'} 2\n", done.stderr


@pytest.mark.parametrize(
    ("source", "code"),
    [
        ("mine_a", "from gymnasium.envs.classic_control import CartPoleEnv as parallel_env"),
        (
            "mine_b:MineB-v0",
            "import gymnasium\n"
            "gymnasium.register('MineB-v0', 'gymnasium.envs.classic_control:CartPoleEnv')",
        ),
    ],
    ids=["PettingZoo module", "Gymnasium id"],
)
def test_modules_of_the_working_directory_are_copied(project, monkeypatch, source, code):
    monkeypatch.syspath_prepend(project)
    put(project, {(name := f"{source.partition(':')[0]}.py"): code})
    study, run = load(write(project, {"env": {"source": source}})), RunDirectory.create("", None)
    with sources.for_training(study):
        EnvSchedule(study.experiment).make(0, 0).close()
        run.write_experiment(study.resolved(), sources.copy(run.path, study))
    (project / name).unlink()
    assert check(run.path / "experiment.yaml")["env"].startswith(f"{run.path}/source/{name}:")


def test_a_run_that_copied_only_code_looks_beside_the_original(tmp_path):
    run = shutil.copytree(STORED / "format-1" / FRAMEWORKS[0], tmp_path / "run")
    with (run / "source/coin.py").open("a") as code:
        code.write("\nopen(__file__.replace('coin.py', 'odds.txt')).close()\n")
    with pytest.raises(ConfigError, match=f"(?s)odds.txt.*copy or link it into {run}/source"):
        evaluate(run, episodes=1)
    put(home := tmp_path / "home", {"odds.txt": ""})
    plan = json.loads((run / "plan.json").read_text())
    (run / "plan.json").write_text(json.dumps(plan | {"env": f"{home}/coin.py:Coin"}))
    assert evaluate(run, episodes=1)["return_mean"] == 10
    assert files_in(run / "source") == {"coin.py"}


def test_an_older_run_keeps_the_data_beside_its_code_through_a_resume(freeze, project):
    run = freeze("return natively(HERE / 'net')", {"net": "2"}, include="net")
    (run / "files.jsonl").unlink()
    (run / "source.json").write_text(json.dumps({"source": {"folder": str(project)}}))
    put(project, {"net": "100"})
    with sources.for_training(study := load(run / "experiment.yaml")):
        sources.copy(run, study)
        assert list(sources.free_native_outputs()) == []
    assert pay(run)[0] == 2


def test_an_included_file_that_changes_during_training_stops_the_next_trial(project):
    put(project, {"env.py": ENV.format("return 0"), "net": "2", "out/result": "old"})
    settings = {"env": {"source": "env.py:Env", "args": {"folder": "out"}}, "include": "net"}
    study, run = load(write(project, settings)), RunDirectory.create("", None)
    with sources.for_training(study):
        run.write_experiment(study.resolved(), sources.copy(run.path, study))
        run.write_json("plan.json", {})
        os.system("echo new > out/result")
        sources.inputs(study.experiment, run.path)
        (warning,) = sources.free_native_outputs()
        assert "out/result changed during training" in warning
        os.system("echo 3 > net")
        with pytest.raises(ConfigError, match="net has changed"):
            sources.inputs(study.experiment, run.path)
    put(project, {"net": "2"})
    assert pay(run.path) == (0, [])
