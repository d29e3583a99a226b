"""Copies of an environment share a process only where that is shown to be safe."""

import json

import pytest

from harness import ConfigError, check
from harness.probing.interference import doubt_about_sharing
from harness.probing.probe import probe_env
from harness.probing.shared_state import ReachableState
from tests.cases.copies import CHANCES
from tests.support import case, experiment, harness, write

EVALUATED = {"evaluation": {"every": 1}}


@pytest.fixture
def checked(tmp_path):
    def checked(name, args=None, *overrides, **sections):
        """Whether a process has several copies, and the notes."""
        config = {"env": {"source": case(f"copies.py:{name}"), "args": args}} | sections
        config["resources"] = {"gpu": "none", "env_runners": 0}
        description = check(write(tmp_path, config), overrides=overrides)
        copies = [each["envs_per_runner"] for each in description["plan"]["trials"].values()]
        return max(copies) > 1, " ".join(description["notes"])

    return checked


@pytest.mark.parametrize("chance", CHANCES)
def test_noise_alone_never_keeps_copies_apart(checked, chance):
    assert checked("Traffic", {"chance": chance}, **EVALUATED) == (True, "")


@pytest.mark.parametrize(
    ("home", "chance"),
    [*(("global", each) for each in CHANCES), ("default", "system"), ("class", "system")],
)
def test_a_shared_simulator_gets_a_process_for_each_copy_whatever_its_chance(checked, home, chance):
    args = {"home": home, "chance": chance}
    shares, notes = checked("Traffic", args)
    assert not shares and ("are not independent" in notes) == (chance != "system")
    with pytest.raises(ConfigError, match=r"Remove resources\.envs_per_runner"):
        checked("Traffic", args, "resources.envs_per_runner=2")


@pytest.mark.parametrize(
    ("name", "args"), [("Counted", {"chance": "new"}), ("NativeDays", None), ("Configured", None)]
)
def test_what_is_shared_and_harmless_keeps_the_speed(checked, name, args):
    assert checked(name, args, **EVALUATED) == (True, "")


@pytest.mark.parametrize(
    ("name", "args", "reason"),
    [
        ("Native", None, "may not be independent"),
        ("Counted", {"chance": "system"}, "Counted.built"),
        ("HiddenGoal", None, "write to the global SIMULATOR"),
    ],
)
def test_what_cannot_be_decided_gets_one_copy_unless_the_user_knows(checked, name, args, reason):
    shares, notes = checked(name, args)
    assert not shares and reason in notes
    assert checked(name, args, "env.one_per_process=false") == (True, "")


def test_a_class_without_a_module_counts_as_native():
    pointer = eval("type('SwigPyObject', (), {})", {})()
    assert not hasattr(type(pointer), "__module__")
    assert ReachableState([]).is_complete and not ReachableState([pointer]).is_complete


def test_state_outside_python_is_watched_to_an_episodes_end(checked, monkeypatch):
    monkeypatch.setenv("STEPS", "")
    monkeypatch.setattr("harness.probing.interference.SECONDS", 60)
    assert "changes the first one's rewards" in checked("PaysLate")[1]


@pytest.mark.parametrize("is_shared", [False, True])
def test_forks_decide_for_native_code_whose_episodes_do_not_repeat(tmp_path, is_shared):
    env = {"source": case("copies.py:NativeSeed"), "args": {"is_shared": is_shared}}
    config = {"env": env, "resources": {"gpu": "none", "envs_per_runner": 2}}
    result = harness("check", write(tmp_path, config))
    assert ("changes the first one's episode" in result.stderr) == is_shared
    assert result.returncode == (2 if is_shared else 0)


@pytest.mark.parametrize(("is_fixed", "locks"), [(True, True), (True, False), (False, True)])
def test_a_simulator_with_a_fixed_file_has_one_copy_at_a_time(tmp_path, is_fixed, locks):
    args = {"folder": str(tmp_path), "is_fixed": is_fixed, "locks": locks}
    env = {"source": case("fixed_address.py:OnDisk"), "args": args}
    settings = {"env": env, "resources": {"gpu": "none"}, "seeds": [0, 1]}
    found = json.loads(harness("check", write(tmp_path, settings), "--json").stdout)
    runners = found["plan"]["trials"]["trial_000"]["env_runners"]
    assert (found["plan"]["concurrent_trials"] == 1 and not runners) == is_fixed
    assert any("one copy runs at a time" in note for note in found["notes"]) == is_fixed


def test_runners_for_a_simulator_with_a_fixed_file_are_refused(tmp_path):
    args = {"folder": str(tmp_path), "is_fixed": True, "locks": False}
    env = {"source": case("fixed_address.py:OnDisk"), "args": args, "one_per_process": True}
    settings = {"env": env, "resources": {"gpu": "none", "env_runners": 2}}
    result = harness("check", write(tmp_path, settings))
    assert result.returncode == 2 and "write resources.env_runners: 0" in result.stderr


def test_a_disturbance_that_was_seen_cannot_be_overruled(checked):
    with pytest.raises(ConfigError, match=r"not independent.*Write env.one_per_process: true"):
        checked("Traffic", {"home": "global"}, "env.one_per_process=false")


@pytest.mark.parametrize(
    ("name", "override"),
    [
        ("Configured", "evaluation={every: 1, args: {price: 2}}"),
        ("Configured", "curriculum.stages=[{args: {price: 1}, until: 9}, {args: {price: 2}}]"),
        ("Configured", "env.randomize={price: {uniform: [1, 2]}}"),
        ("ShutsDown", "stop.score=9"),
        ("Fleet", "evaluation.every=1"),
        ("Traffic", "search.space={env.args.home: {grid: [own, global]}}"),
    ],
)
def test_every_place_where_two_copies_meet_counts(checked, name, override):
    assert "independent" not in checked(name)[1]
    shares, notes = checked(name, None, override)
    assert not shares and "So each process gets one" in notes


def test_a_simulator_that_keeps_its_first_arguments_cannot_be_given_others(tmp_path):
    config = {"env": {"source": case("copies.py:KeepsItsFirstPrice")}, "resources": {"gpu": "none"}}
    result = harness("check", write(tmp_path, config | {"evaluation": {"args": {"price": 2}}}))
    assert result.returncode == 2 and "arguments of the first one" in result.stderr


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_list_that_copies_add_to_is_followed_to_the_episodes_end(is_shared):
    chosen = experiment(case("misread.py:Ledger"), {"is_shared": is_shared})
    doubt = doubt_about_sharing(chosen, probe_env(chosen), closes=False, can_fork=False)
    assert bool(doubt and doubt.is_disturbance) == bool(doubt) == is_shared
