"""The protocol, on a real server with a scripted actor, and then with a real run."""

import http.client
import json
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest

from harness import ConfigError, load_policy
from harness.client import PolicyClient, ServerError
from harness.config.settings import Server
from harness.envs.vector.episode_stats import EpisodeStats
from harness.models.actor import ActorOutput
from harness.probing.probe import probe_env
from harness.runs.reader import StoredRun
from harness.sampling import rollout as c
from harness.serving import sessions
from harness.serving.address import check_address
from harness.serving.app import ExternalSampler
from harness.spaces.masks import MASK, masked
from tests.inference.test_inference import serving
from tests.support import ROOT, USERS_ENVIRONMENT, command, experiment, free_port, warned, write
from tests.training.test_runs import summary

SPACES = {
    "source": "external",
    "observation_space": {"dict": {"x": {"box": {"shape": [1], "low": -1, "high": 1}}}},
    "action_space": {"discrete": 3},
}


class Highest:
    """Takes the highest action that is allowed."""

    initial_state = ()

    def act(self, rows, state, explore, extras):
        logits = masked(np.tile(np.arange(3, dtype=np.float32), (len(rows), 1)), extras[MASK])
        return ActorOutput(logits.argmax(1)[:, None], np.zeros(len(rows)), logits)


@pytest.fixture
def server():
    """Starts a policy server that collects `steps` steps in a thread."""
    started = []

    def server(steps=10**9, agents="a*", **settings):
        port, episode_stats, done = free_port(), EpisodeStats(), threading.Event()
        chosen = experiment(
            env=SPACES, policies={"p": {"agents": agents}}, server={"port": port, **settings}
        )
        sampler = ExternalSampler(probe_env(chosen), chosen, {"p": Highest()}, episode_stats, {})

        def work():
            while episode_stats.env_steps < steps and not done.is_set():
                sampler._batcher.process_requests(steps - episode_stats.env_steps)

        def batch():
            thread.join(20)
            return sampler.sample(0, whole_episodes=False)["p"]

        (thread := threading.Thread(target=work, daemon=True)).start()
        started.append((done, sampler))
        return SimpleNamespace(
            port=port, url=f"127.0.0.1:{port}", episode_stats=episode_stats, batch=batch
        )

    yield server
    for done, sampler in started:
        done.set()
        sampler.close()


def send(server, path, body=None, method="POST", headers=None):
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=20)
    content = json.dumps(body) if isinstance(body, dict | list) else body
    connection.request(method, path, content, headers or {"Content-Type": "application/json"})
    response = connection.getresponse()
    return response.status, json.loads(response.read())


def seen(**numbers):
    return {agent: {"x": [number]} for agent, number in numbers.items()}


def test_rewards_terminations_and_truncations_reach_the_right_rows(server):
    running = server(steps=3)
    client = PolicyClient(running.url)
    episode = client.start_episode()
    infos = {"a2": {"action_mask": [1, 1, 0]}}
    assert client.get_action(episode, seen(a1=0.1, a2=0.2), infos) == {"a1": 2, "a2": 1}
    client.log_returns(episode, {"a1": 1, "a2": 2}, {"a1": {"speed": 7}}, {"a2": True})
    client.log_returns(episode, {"a1": np.float32(10)})
    assert client.get_action(episode, seen(a1=0.3, a2=0.9)) == {"a1": 2}
    client.log_returns(episode, {"a1": 100})
    assert client.get_action(episode, seen(a2=0.4)) == {"a2": 2}
    client.log_returns(episode, {"a1": 100, "a2": 5})
    client.end_episode(episode, seen(a1=0.5, a2=0.6), truncated=True)
    rows = (rollout := running.batch()).columns
    table = np.c_[rows[c.OBS], rows[c.REWARDS], rows[c.TERMINATED], rows[c.TRUNCATED]]
    expected = [[0.1, 11, 0, 0], [0.3, 200, 0, 1], [0.2, 2, 1, 0], [0.4, 5, 0, 1]]
    np.testing.assert_allclose(table, expected, atol=1e-6)
    np.testing.assert_allclose(rollout.final_inputs[c.OBS], [[0.5], [0.6]], atol=1e-6)
    assert [each.total for each in running.episode_stats.episodes] == [218]
    assert running.episode_stats.infos.means() == {"speed": 7}


def test_a_vanished_client_stalls_nobody_and_its_episode_is_truncated(server):
    running = server(steps=3, episode_timeout=1, max_episodes=2)
    gone, other = PolicyClient(running.url), PolicyClient(running.url)
    gone.get_action(gone.start_episode("lost"), seen(a=0.7))
    episode = other.start_episode()
    with pytest.raises(ServerError, match="2 episodes are open") as refusal:
        other.start_episode()
    assert refusal.value.status == 429
    other.get_action(episode, seen(a=0.1))
    other.end_episode(episode)
    while send(running, "/health", method="GET")[1]["open_episodes"]:
        time.sleep(0.1)
    with pytest.raises(ServerError, match="No episode lost is open"):
        gone.get_action("lost", seen(a=0))
    other.get_action(episode := other.start_episode(), seen(a=0.2))
    other.end_episode(episode)
    rollout = running.batch()
    assert rollout.columns[c.TERMINATED].tolist() == [False, True, True]
    assert rollout.final_inputs[c.OBS].ravel() == pytest.approx([0.7])
    assert len(running.episode_stats.episodes) == 2


PADDED_TEXT = ["x" * 100_000] + [0] * 100_000
"""NumPy would ask for 40 GB."""
BAD = [
    ('{"observations": ', 400, "body"),
    ("[" * 100_000, 400, "body"),
    (b"\x80\x04K\x01.", 400, "body"),
    ([], 422, "body"),
    ({}, 422, "observations"),
    ({"observations": seen(a=0), "reward": {}}, 422, "reward"),
    ({"observations": seen(a=0), "rewards": {"a": "1"}}, 422, "rewards.a"),
    ('{"observations": {}, "rewards": {"a": NaN}}', 422, "rewards.a"),
    ({"observations": {}, "rewards": {"a": 1e300}}, 422, "rewards.a"),
    ({"observations": {}, "rewards": {"z": 1}}, 422, "rewards.z"),
    ({"observations": {}, "terminated": {"__all__": True}}, 422, "terminated.__all__"),
    ({"observations": seen(z=0)}, 422, "observations.z"),
    ({"observations": seen(a=0, a2=1.5)}, 422, "observations.a2"),
    ({"observations": seen(a="0")}, 422, "observations.a"),
    ({"observations": seen(a=10**400)}, 422, "observations.a"),
    ('{"observations": {"a": {"x": [Infinity]}}}', 422, "observations.a"),
    ({"observations": {"a": None}}, 422, "observations.a"),
    ({"observations": {"a": {"x": [0, 0]}}}, 422, "observations.a"),
    ({"observations": {"a": {"x": [0], "\ud800": 1}}}, 422, "observations.a"),
    ({"observations": seen(a=0), "infos": {"a": {MASK: [0, 0, 0]}}}, 422, "infos.a.action_mask"),
    ({"observations": seen(a=0), "infos": {"a": {MASK: [1, [1], {}]}}}, 422, "infos.a.action_mask"),
    ({"observations": seen(a=0), "infos": {"a": {MASK: "yes"}}}, 422, "infos.a.action_mask"),
    ({"observations": {"a": {"x": PADDED_TEXT}}}, 422, "observations.a"),
    ({"observations": seen(a=0), "infos": {"a": {MASK: PADDED_TEXT}}}, 422, "infos.a.action_mask"),
    ('{"observations": {"a": ' + "[" * 900 + "]" * 900 + "}}", 422, "body"),
    ({"observations": seen(a=0), "infos": {"a": {"k" * 201: {"x": 1}}}}, 422, "body"),
    ({"observations": {f"a{n}": 0 for n in range(10_001)}}, 422, "body"),
    (
        {"observations": seen(**{f"a{n}": n == 77 and 2 for n in range(99)})},
        422,
        "observations.a77",
    ),
    ("[" + "[]," * 2**20 + "0]", 413, "body"),
]


def test_a_bad_request_gets_a_4xx_that_names_the_field_and_changes_nothing(server):
    running = server(steps=1)
    assert send(running, "/v1/episodes", {"episode_id": "e"}) == (200, {"episode_id": "e"})
    assert send(running, "/v1/episodes", {"episode_id": "e"})[0] == 409
    path = "/v1/episodes/e/actions"
    assert send(running, path, {"observations": seen(a=0.5)}) == (200, {"actions": {"a": 2}})
    answers = [send(running, path, body) for body, _, _ in BAD]
    assert [(status, body["field"]) for status, body in answers] == [each[1:] for each in BAD]
    huge = {"Content-Type": "application/json", "Content-Length": str(10**9)}
    assert send(running, path, headers=huge)[0] == 413
    last = {"rewards": {"a": 3}, "infos": {"a": {"large": 10**400}}}
    assert send(running, "/v1/episodes/e/end", last)[0] == 200
    assert running.batch().columns[c.REWARDS].tolist() == [3]


def test_without_a_token_only_this_machines_name_and_no_other_site_is_answered(server):
    running = server()
    for header, value, status in [
        ("Host", "other.example", 403),
        ("Host", f"localhost:{running.port}", 200),
        ("Origin", "http://other.example", 403),
        ("Origin", "http://127.0.0.1:1", 403),
        ("Origin", "null", 403),
        ("Origin", f"http://{running.url}", 200),
    ]:
        assert send(running, "/v1/episodes", headers={header: value})[0] == status, value


def test_short_requests_cannot_stand_for_more_numbers_than_the_limits(server, monkeypatch):
    wide = {"repeated": {"max_len": 1000, "item": {"box": {"shape": [100]}}}}
    monkeypatch.setitem(SPACES, "observation_space", wide)
    monkeypatch.setattr(sessions, "_NUMBERS_OPEN", 350_000)
    client = PolicyClient(server().url)
    first, second = client.start_episode(), client.start_episode()
    pair = {"a1": [], "a2": []}
    assert client.get_action(first, pair) == {"a1": 2, "a2": 2}
    for agents, status in (({f"a{n}": [] for n in range(9000)}, 422), (pair, 429)):
        with pytest.raises(ServerError) as refusal:
            client.get_action(second, agents)
        assert refusal.value.status == status
    client.end_episode(first)
    assert client.get_action(second, pair) == {"a1": 2, "a2": 2}


def test_a_token_guards_all_but_health(server, monkeypatch):
    with pytest.raises(ConfigError, match="needs a token"):
        check_address(Server(host="0.0.0.0"))
    monkeypatch.setenv("HARNESS_TOKEN", "secret")
    running = server()
    assert send(running, "/health", method="GET") == (200, {"status": "ok", "open_episodes": 0})
    assert (
        send(running, "/v1/episodes")[0] == send(running, "/openapi.json", method="GET")[0] == 401
    )
    with pytest.raises(ServerError, match="Bearer"):
        PolicyClient(running.url, "guess").start_episode()
    assert PolicyClient(running.url).start_episode("mine") == "mine"
    _, document = send(running, "/openapi.json", None, "GET", {"Authorization": "Bearer secret"})
    assert "/v1/episodes/{episode_id}/actions" in document["paths"]
    with pytest.raises(ConfigError, match=f"Cannot listen on 127.0.0.1:{running.port}"):
        check_address(Server(port=running.port))


def test_the_client_needs_only_the_standard_library():
    line = [sys.executable, "-I", "-S", ROOT / "harness/client.py"]
    assert subprocess.run(line).returncode == 0


LEARNED_RETURN = 40
"""As a mean of 100 episodes of CartPole, where a random policy gets 22 with an error of 1.2."""


@contextmanager
def cartpole_clients(url, count):
    line = [sys.executable, ROOT / "scripts/cartpole_client.py", url]
    clients = [
        subprocess.Popen([*line, str(seed)], stdout=subprocess.DEVNULL) for seed in range(count)
    ]
    try:
        yield clients
    finally:
        for client in clients:
            client.kill()
            client.wait()


@contextmanager
def waiting_for_clients(arguments, host):
    """The command's process, and its URL once it has announced that."""
    url = f"http://{host}:{(port := free_port())}"
    line = command(*arguments, "--set", f"server={{host: {host}, port: {port}}}")
    env = USERS_ENVIRONMENT | {"CUDA_VISIBLE_DEVICES": ""}
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True, env=env) as trainer:
        try:
            announcement = f"Waiting for clients. The trial listens at {url}"
            assert any(announcement in printed for printed in trainer.stdout)
            yield trainer, url
        finally:
            trainer.terminate()


def play_cartpole(url, steps):
    """Play whole episodes until that many steps are over, and then leave."""
    env, client = gymnasium.make("CartPole-v1"), PolicyClient(url, wait=180)
    while steps > 0:
        episode, (observation, _) = client.start_episode(), env.reset(seed=steps)
        terminated = truncated = False
        while not (terminated or truncated):
            action = client.get_action(episode, observation)
            observation, reward, terminated, truncated, _ = env.step(action)
            client.log_returns(episode, reward)
            steps -= 1
        client.end_episode(episode, observation, truncated=not terminated)


def test_appo_learns_from_clients(build):
    port = free_port()
    env = SPACES | {"observation_space": {"box": {"shape": [4]}}, "action_space": {"discrete": 2}}
    training = {"lr": 3e-3, "num_epochs": 4, "minibatch_size": 250, "vf_loss_coeff": 0.01}
    settings = {"algorithm": "APPO", "env": env, "training": training, "server": {"port": port}}
    trainer = build(settings | {"preset": "rllib", "model": {"fcnet_hiddens": [32, 32]}})
    with cartpole_clients(f"127.0.0.1:{port}", 3):
        assert any(trainer.step().row()["return_mean"] >= LEARNED_RETURN for _ in range(40))


@pytest.mark.ray
def test_clients_train_a_policy_that_then_moves_resumes_and_serves(tmp_path):
    shipped = ROOT / "configs/external_cartpole.yaml"
    path = write(
        tmp_path, {"extends": str(shipped), "stop": {"return": 1}, "report": {"play": False}}
    )
    train = ["train", path, "--out", tmp_path / "run"]
    with (
        waiting_for_clients(train, "127.0.0.1") as (trainer, url),
        cartpole_clients(url, 2) as clients,
    ):
        assert [client.wait(400) for client in clients] == [0] * 2
        assert trainer.wait(60) == 0
    (first,) = summary(tmp_path / "run")["trials"]
    assert 3 <= first["iterations"] <= 10 and first["return_mean"] > 10

    run = shutil.move(tmp_path / "run", tmp_path / "moved")
    resume = ["resume", run, "--set", "stop={iterations: 999}", "--set", "checkpoint.every=999"]
    with waiting_for_clients(resume, "127.0.0.2") as (trainer, url):
        # One batch and part of the next, so that the signal finds the trial waiting for steps.
        play_cartpole(url, steps=1050)
        assert any(f"iteration {first['iterations'] + 1}," in line for line in trainer.stdout)
        trainer.send_signal(signal.SIGTERM)
        assert trainer.wait(60) == 143
    (second,) = summary(run)["trials"]
    assert second["checkpoint_iteration"] == second["iterations"] > first["iterations"]

    policy = load_policy(run, explore=False)
    observations = np.random.default_rng(0).normal(0, 0.1, (30, 4))
    with serving(run, "--greedy") as address:
        client = PolicyClient(address)
        episode = client.start_episode()
        served = [client.get_action(episode, each) for each in observations]
    assert served == [policy.act({"agent": each})["agent"] for each in observations]
    assert set(served) == {0, 1}


def test_a_client_waits_through_a_port_that_hangs_up_until_the_server_is_there(server):
    with socket.create_server(("127.0.0.1", 0)) as published, ThreadPoolExecutor() as pool:
        port = published.getsockname()[1]
        started = pool.submit(PolicyClient(f"127.0.0.1:{port}", wait=30).start_episode, "e")
        published.accept()[0].close()
        published.close()
        server(port=port)
        assert started.result() == "e"
    with pytest.raises(ConnectionError, match=r"No server answers at 127\.0\.0\.1"):
        PolicyClient(f"127.0.0.1:{free_port()}", wait=0.3).start_episode()


def test_actions_come_back_under_the_ids_that_were_sent(server):
    client = PolicyClient(server(agents=[0, 1, "a"]).url)
    actions = client.get_action(client.start_episode(), {i: {"x": [0]} for i in (0, 1, "a")})
    assert actions == {0: 2, 1: 2, "a": 2} and actions["1"] == 2


def test_a_run_says_so_if_clients_send_none_of_the_masks_that_it_asks_for(build):
    port = free_port()
    config = {"env": SPACES | {"action_mask": "legal"}, "server": {"port": port}}
    trainer = build(config | {"training": {"train_batch_size": 1, "num_epochs": 1}})

    def play(info):
        client = PolicyClient(f"127.0.0.1:{port}")
        action = client.get_action(name := client.start_episode(), {"a": {"x": [0]}}, {"a": info})
        client.end_episode(name)
        return action["a"]

    with ThreadPoolExecutor(1) as pool:
        pool.submit(play, {})
        assert warned(trainer.step().row(), "no client has sent any legal")
        action = pool.submit(play, {"legal": [0, 0, 1]})
        assert not warned(trainer.step().row(), "no client has sent")
        assert action.result() == 2


def test_a_run_stores_its_server_block_and_is_served_with_its_limits(build, save):
    block = {"port": free_port(), "max_episodes": 1}
    run = save(build({"env": SPACES, "server": block}))
    assert StoredRun.open(run).study().experiment.server == Server(**block)
    with serving(run) as address:
        PolicyClient(address).start_episode()
        with pytest.raises(ServerError, match="1 episodes are open"):
            PolicyClient(address).start_episode()


MASKED = """
import gymnasium


class Masked(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        return [0.0], {"action_mask": [1, 1, 0]}

    def step(self, action):
        return [0.0], 1.0, bool(action), False, {"action_mask": [1, 1, 0]}
"""


def test_a_policy_that_always_had_masks_is_not_served_without(build, save, tmp_path):
    (tmp_path / "masked.py").write_text(MASKED)
    training = {"train_batch_size": 20, "num_epochs": 1}
    trainer = build({"env": {"source": "masked.py:Masked"}, "training": training})
    trainer.step()
    with serving(save(trainer)) as address:
        client = PolicyClient(address)
        episode = client.start_episode()
        with pytest.raises(ServerError, match="trained with masks") as refusal:
            client.get_action(episode, [0.0])
        assert (refusal.value.status, refusal.value.field) == (422, "infos.agent.action_mask")
        assert client.get_action(episode, [0.0], {"action_mask": [0, 1, 0]}) == 1
