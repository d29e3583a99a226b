"""Evaluating, loading, exporting and serving, from a checkpoint that a real algorithm wrote."""

import json
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pytest
from PIL import Image

import harness
from harness import ConfigError
from harness.client import PolicyClient
from harness.envs import airnet
from harness.inference import run_policy
from harness.runners.worker import Evaluation
from tests.backends.support import LSTM, scrambled, settings, train_until
from tests.cases import tasks
from tests.released.stored import STORED
from tests.support import FRAMEWORKS, ROOT, USERS_ENVIRONMENT, case, command, free_port

OLD_RUN = STORED / "format-1" / FRAMEWORKS[0]
AIRNET = {
    "preset": "rllib",
    "env": {"source": "airnet", "args": {"aircraft": 5, "max_steps": 30}},
    "policies": {
        "bs": {"agents": "bs_*"},
        "ac": {
            "agents": "ac_*",
            "model": LSTM | {"vf_share_layers": False, "encoder": "attention"},
        },
    },
    "model": {"fcnet_hiddens": [8], "critic": "central"},
    "training": {"train_batch_size": 30, "num_epochs": 1},
}


def play(env, policies, steps, seed=0):
    """Give every policy what the first one meets, and check that they all act as it does."""
    result = env.reset(seed=seed)
    step, taken = (result[0], {}, {}, {}, result[1]), []
    for _ in range(steps):
        actions, *others = (policy(*step) for policy in policies)
        for theirs in others:
            assert theirs.keys() == actions.keys()
            for agent, action in actions.items():
                np.testing.assert_allclose(flat(theirs[agent]), flat(action), atol=1e-3)
        if step[2].get("__all__") or step[3].get("__all__"):
            assert not actions
            result = env.reset()
            step = result[0], {}, {}, {}, result[1]
            continue
        taken += map(flat, actions.values())
        step = env.step(actions)
    return np.array(taken)


def flat(action):
    if isinstance(action, dict):
        return np.concatenate([flat(action[key]) for key in sorted(action)])
    return np.ravel(action)


@contextmanager
def serving(source, *options, **env):
    port = free_port()
    line = command("serve", source, "--port", port, *options)
    with subprocess.Popen(
        line, stdout=subprocess.PIPE, text=True, env=USERS_ENVIRONMENT | env
    ) as child:
        try:
            assert f"http://127.0.0.1:{port}" in child.stdout.readline()
            yield f"127.0.0.1:{port}"
        finally:
            child.send_signal(signal.SIGTERM)
        assert child.wait(30) == 0


def over_http(client):
    episodes = []

    def act(observations, rewards, terminated, truncated, infos):
        episodes[:] = episodes or [client.start_episode()]
        client.log_returns(episodes[0], rewards, infos, terminated)
        if terminated.get("__all__") or truncated.get("__all__"):
            return client.end_episode(episodes.pop(), observations, truncated=True) or {}
        return client.get_action(episodes[0], observations)

    return act


def test_every_way_of_acting_agrees_with_training(build, framework, save, tmp_path):
    trainer = scrambled(build(AIRNET))
    run = save(trainer)
    exported = harness.export(run, tmp_path / "export")
    assert max(exported["differences"].values()) < 1e-4
    with serving(tmp_path / "export") as address:
        policies = [harness.load_policy(each) for each in (run, tmp_path / "export")]
        policies += [run_policy.Policy(tmp_path / "export"), over_http(PolicyClient(address))]
        taken = play(airnet.make(aircraft=5, max_steps=30, face="dicts"), policies, 70)
    assert len(np.unique(taken, axis=0)) > 5

    # Training's own evaluation draws its first seed so.
    seed = int(trainer.spec.rng(2).integers(2**31, size=1)[0])
    (episode,) = trainer.runners.evaluate(Evaluation(1), trainer.policy_weights())
    assert harness.evaluate(run, episodes=1, seed=seed)["return_mean"] == pytest.approx(
        episode.total
    )


@pytest.mark.parametrize(
    ("task", "model"), [(tasks.Dials, LSTM | {"free_log_std": True}), (tasks.Spot, {})]
)
def test_exports_of_mixed_actions_and_images_with_a_normaliser(
    build, framework, save, tmp_path, task, model
):
    config = settings(f"tasks.py:{task.__name__}", "APPO", model=model)
    config["env"]["normalize"] = True
    trainer = build(config, eager=True, envs_per_runner=10)
    trainer.step()
    run = save(scrambled(trainer))
    harness.export(run, tmp_path / "export")
    policies = [harness.load_policy(each) for each in (run, tmp_path / "export")]
    taken = play(task(), [*policies, run_policy.Policy(tmp_path / "export")], 20)
    assert len(np.unique(taken, axis=0)) > 1


def test_a_custom_recurrent_model_is_exported(build, save, framework, tmp_path):
    if framework == "torch":
        model = {"custom": case("torch_code.py:Remembering"), "custom_model_config": {"width": 4}}
    else:
        model = LSTM | {"custom": case("old_style_model.py:Normalised")}
    config = settings("old_style_env.py:Relay", model=model, train_batch_size=8, num_epochs=1)
    trainer = build(config, eager=True)
    trainer.step()
    written = harness.export(save(trainer), tmp_path / "export")
    description = json.loads((tmp_path / "export/policy.json").read_text())
    assert written["differences"]["shared"] < 1e-4
    assert description["policies"]["shared"]["initial_state"]


def test_a_policy_remembers_until_it_is_reset_and_beats_chance(build, save):
    trainer = build(settings("tasks.py:Recall", model=LSTM), envs_per_runner=4)
    train_until(trainer, 3.8)
    run = save(trainer)
    scores = harness.evaluate(run, episodes=60)
    assert scores["return_mean"] == 4
    low, high = scores["random"]["return_interval"]
    assert low < 2 < high < 2.5
    assert harness.evaluate(run, episodes=60) == scores

    policy = harness.load_policy(run)
    for bits in ([0, 1], [1, 0]):
        policy.reset()
        policy.act({"a_0": 2.0 * np.array(bits) - 1})
        with pytest.raises(ConfigError, match=r"Agent a_0: observation has shape \(3,\)"):
            policy.act({"a_0": np.zeros(3)})
        actions = [policy.act({"a_0": np.zeros(2)}, {}) for _ in range(2)]
        assert actions[-1]["a_0"].tolist() == bits


def test_evaluation_takes_other_arguments_and_films(build, save, tmp_path):
    run = save(build(AIRNET))
    overrides = ["env.args.aircraft=10", "env.args.max_steps=4"]
    scores = harness.evaluate(run, episodes=2, overrides=overrides, video=tmp_path / "a.gif")
    assert scores["episode_len_mean"] == 4
    assert scores["return_mean"] == pytest.approx(
        sum(p["return_mean"] for p in scores["policies"].values())
    )
    with Image.open(tmp_path / "a.gif") as film:
        assert (film.n_frames, film.size) == (4, (480, 480))


def test_an_export_runs_with_only_numpy_and_onnxruntime(cli, tmp_path):
    result = cli("export", OLD_RUN, "--out", tmp_path / "export")
    assert result.returncode == 0, result.stderr
    (tmp_path / "lib").mkdir()
    for package in (np, __import__("onnxruntime")):
        site = ROOT.joinpath(package.__file__).parent.parent
        for folder in site.glob(f"{package.__name__}*"):
            (tmp_path / "lib" / folder.name).symlink_to(folder)
    program = (
        "import sys; sys.path += ['lib', 'export']; from run_policy import Policy\n"
        "print([int(Policy().act({a: [x]})[a]) for a in ('a_0', 'b_9') for x in (3, 4)])"
    )
    line = [sys.executable, "-I", "-S", "-c", program]
    assert (
        subprocess.run(line, cwd=tmp_path, capture_output=True, text=True).stdout
        == "[0, 1, 0, 1]\n"
    )
    assert cli("export", OLD_RUN, "--out", tmp_path / "export").returncode == 2


def test_evaluate_prints_one_json_document(cli, tmp_path):
    result = cli("evaluate", OLD_RUN, "--json", "--episodes", 3, "--trial", 0, "--iteration", 6)
    scores = json.loads(result.stdout)
    assert (scores["return_mean"], scores["policies"]["b"]["returns"]) == (10, [5, 5, 5])


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"trial": "3"}, "has no 3. It has: trial_000"),
        ({"iteration": 5}, "There are: 6"),
        ({"overrides": ["training.lr=1"]}, "would be ignored"),
        ({"episodes": 0}, "1 or more"),
        ({"video": "a.avi"}, "must end in .gif"),
        ({"video": "a.gif"}, "whose render"),
    ],
)
def test_what_evaluation_cannot_do_is_named(arguments, expected):
    with pytest.raises(ConfigError, match=expected):
        harness.evaluate(OLD_RUN, **arguments)


def test_a_policy_loads_without_its_environment(build, save, tmp_path):
    shutil.copy(case("tasks.py"), tmp_path / "gone.py")
    run = save(build(settings("") | {"env": {"source": f"{tmp_path}/gone.py:Steady"}}))
    (tmp_path / "gone.py").unlink()
    with pytest.raises(ConfigError, match=r"trained on the observation space.*would not fit"):
        harness.evaluate(run, overrides=["env.source=CartPole-v1"])
    checkpoint = run / "tune/trial_000/checkpoint_000000"
    assert harness.load_policy(checkpoint).act({"anyone": [1.0]})["anyone"] in (0, 1)


def test_a_stored_export_of_format_1_names_each_coin():
    folder = OLD_RUN.with_name("export")
    for policy in (harness.load_policy(folder), run_policy.Policy(folder)):
        for a, b in ((0, 1), (1, 1), (1, 0), (0, 0)):
            assert policy.act({"a_0": [3.0 + a], "b_0": [3.0 + b]}) == {"a_0": a, "b_0": b}
