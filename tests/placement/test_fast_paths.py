"""Stacks, acting and sampling on a pretend GPU, and on a real one where there is one."""

from dataclasses import replace

import numpy as np
import pytest

from harness.envs.vector.episode_stats import EpisodeStats
from harness.plan.trial import FastPaths
from harness.runners.worker import SamplingFault
from tests.backends.support import assert_learn_alike, sample, settings, train_until
from tests.envs.test_batched import assert_follows_the_counters, needs_vmas
from tests.learning import test_stack
from tests.placement.models import MODELS, ONLY_TORCH, config_of, with_custom
from tests.support import case, warned

pytestmark = ONLY_TORCH
ACTING = FastPaths(acting_on_gpu=frozenset({"shared"}))
SAMPLING = replace(ACTING, samples_on_gpu=True)


@pytest.mark.parametrize("name", test_stack.CASES)
def test_a_stack_on_the_gpu_learns_as_separate_policies_on_the_cpu(build, gpu, name):
    config = test_stack.config_of(name)
    config["training"] |= {"num_epochs": 4, "lr": 0.003, "minibatch_size": 80}
    stacked = build(config, gpus=1, paths="planned")
    assert_learn_alike(stacked, build(test_stack.plain(config)), iterations=2, tolerance=0.05)
    device = stacked.learners["a"].device
    assert device.name == "gpu:0" and len(device.graphs) == 1


@pytest.mark.parametrize("model", MODELS)
def test_acting_on_the_gpu_gives_the_cpus_rows(build, gpu, model):
    config = config_of(model, "PPO", "torch")
    paths = (
        replace(ACTING, keeping_bytes=ACTING.acting_on_gpu) if model == "convolution" else ACTING
    )
    expected = sample(build(config, gpus=1))["shared"].columns
    trainer = build(config, gpus=1, paths=paths)
    found = sample(trainer)["shared"].columns
    assert trainer.runners.local_worker.models["shared"].on_gpu
    assert not warned(trainer.step().row(), "fast path")
    rows = slice(1 if "custom recurrent" in model else None)  # It draws its own actions.
    key = "action_dist_inputs"
    np.testing.assert_allclose(found[key][rows], expected[key][rows], atol=1e-3)


def test_a_model_that_cannot_act_on_the_gpu_says_so_and_acts_on_the_cpu(build, gpu):
    trainer = build(with_custom("torch_misplaced.py:KeepsAPlainTensor"), paths=ACTING)
    cause = warned(trainer.step().row(), "fast path")
    assert "acting on the GPU for policy shared, as it failed with:" in cause


def test_outputs_that_differ_on_the_gpu_are_not_used(build, gpu, monkeypatch):
    from harness.backends.torch.ops import TorchOps

    def shifted(self, a, b, bias, stock=TorchOps.matmul):
        return stock(self, a, b, bias) + a.is_cuda

    monkeypatch.setattr(TorchOps, "matmul", shifted)
    trainer = build(config_of("convolution", "PPO", "torch"), paths=ACTING)
    assert np.abs(sample(trainer)["shared"].columns["action_dist_inputs"]).max() < 0.5
    assert "its outputs differ from the CPU's" in warned(trainer.step().row(), "fast path")


def tensors(algorithm="PPO", **args):
    return settings("batched.py:Tensors", algorithm, {"device": "cuda"} | args)


@pytest.mark.parametrize("mode", [None, "NEXT_STEP", "SAME_STEP"])
def test_sampling_on_the_gpu_gives_each_world_its_own_episodes(build, gpu, mode):
    def worlds_and_steps(rollout, table):
        return 8 * rollout.store["obs"].cpu().numpy()[table["store_row"], :2].T

    trainer = build(tensors(mode=mode), gpus=1, paths="planned")
    assert trainer.spec.paths.samples_on_gpu
    for _ in range(3):
        result = trainer.runners.local_worker.sample(41, trainer.policy_weights())
        stats, rollout = result.episode_stats, result.rollouts["shared"]
        assert_follows_the_counters(result.rollouts, worlds_and_steps)
        assert (
            all(each.is_cuda for each in rollout.store.values()) and not rollout.columns["obs"].size
        )
        assert 41 <= stats.env_steps == len(rollout) / 2 < 45 and stats.infos.means() == {"one": 1}
        assert {episode.length for episode in stats.episodes} == {2, 3, 4, 5}
        rows, store = (
            rollout.columns["store_row"],
            {k: v.cpu().numpy() for k, v in rollout.store.items()},
        )
        is_right = (store["actions"][rows, 0] == 1) == (store["obs"][rows, 2] > 0)
        np.testing.assert_array_equal(rollout.columns["rewards"], is_right)


def rich(model, env=(), algorithm="PPO", **args):
    config = settings("batched.py:RichTensors", algorithm, {"device": "cuda"} | args)
    config["model"] = config.get("model", {}) | {"critic": "central"} | model
    config["env"] |= {"normalize": True, "agent_id": True, "team_reward": "sum"} | dict(env)
    return config


def trajectories(rollout):
    """Each one's columns, whether or not they are in the store. The order is that of the inputs."""
    store = {key: each.cpu().numpy() for key, each in rollout.store.items()}
    table, is_final = rollout.with_final_rows()
    columns = dict(table.columns)
    if store:
        columns |= {key: each[table.columns["store_row"]] for key, each in store.items()}
        del columns["store_row"]
    for key in columns.keys() & {"actions", "action_dist_inputs", "action_mask"}:
        columns[key][is_final] = 0
    if table.seq_lens is not None:
        columns["seq_lens"] = table.seq_lens.repeat(table.seq_lens)
        columns["states"] = np.hstack(table.states).repeat(table.seq_lens, axis=0)
    ends = np.flatnonzero(is_final | columns["terminateds"])[:-1] + 1
    found = [
        {k: v[rows] for k, v in columns.items()} for rows in np.split(np.arange(len(table)), ends)
    ]
    return sorted(found, key=lambda each: each["obs"].round(3).tolist())


MEMORY = {"rnn": "lstm", "lstm_use_prev_action": True, "lstm_use_prev_reward": True}
MEMORY["max_seq_len"] = 2


@pytest.mark.parametrize("mode", [None, "NEXT_STEP", "SAME_STEP"])
@pytest.mark.parametrize(
    ("model", "env", "args", "policies"),
    [
        ({}, {}, {}, "shared"),
        (MEMORY, {"global_state": "mean"}, {}, "shared"),
        (MEMORY | {"rnn": "gru"}, {}, {"has_state": True, "continuous": True}, "per_agent"),
        (
            {"rnn": "gru", "critic": "own"},
            {"normalize": False, "team_reward": None},
            {},
            "per_agent",
        ),
    ],
    ids=["side by side", "mean", "state", "own"],
)
def test_sampling_there_gives_the_hosts_rollouts(
    build, gpu, monkeypatch, mode, model, env, args, policies
):
    from harness.backends.torch import ops, tensor_policy
    from harness.models.actor import ActionSampler

    # The two draw different random numbers, so both act greedily.
    draw = ActionSampler.__call__
    monkeypatch.setattr(ActionSampler, "__call__", lambda a, b, _, c=None: draw(a, b, False, c))
    monkeypatch.setattr(tensor_policy, "sample", lambda each, **_: ops.sample(each, explore=False))
    config = rich(model, env, mode=mode, **args) | {"policies": policies}
    there, host = build(config, gpus=1, paths="planned"), build(config, gpus=1)
    assert there.spec.paths.samples_on_gpu
    weights = host.policy_weights()
    for _ in range(3):
        found, expected = (each.runners.local_worker.sample(27, weights) for each in (there, host))
        for key in ("env_steps", "agent_steps", "episodes", "masks_seen", "info_masks"):
            assert getattr(found.episode_stats, key) == getattr(expected.episode_stats, key) or (
                key == "episodes" and args.get("continuous")
            )
        for name, rollout in expected.rollouts.items():
            assert found.rollouts[name].store
            pairs = zip(trajectories(found.rollouts[name]), trajectories(rollout), strict=True)
            for ours, theirs in pairs:
                assert ours.keys() == theirs.keys()
                for key in theirs:
                    np.testing.assert_allclose(ours[key], theirs[key], atol=1e-4, err_msg=key)
        for name, stats in expected.observation_stats.items():
            np.testing.assert_allclose(
                found.observation_stats[name].table(), stats.table(), atol=1e-9
            )


@pytest.mark.parametrize("algorithm", ["PPO", "APPO"])
def test_it_learns_there_with_a_central_critic_memory_and_masks(build, gpu, algorithm):
    trainer = build(rich(MEMORY, algorithm=algorithm, num_envs=12), gpus=1, paths="planned")
    first = trainer.step().row()
    assert trainer.spec.paths.samples_on_gpu and not warned(first, "fast path")
    train_until(trainer, first["return_mean"] + 4)


@pytest.mark.ray
def test_callbacks_change_nothing_that_is_learned_there(build, gpu):
    config = rich(MEMORY)
    config["rllib"]["callbacks"] = {"callbacks_class": case("callbacks.py:PerIteration")}
    hosted, plain = (build(each, gpus=1, paths="planned") for each in (config, rich(MEMORY)))
    assert hosted.spec.paths.samples_on_gpu
    rollouts = sample(hosted)
    found, expected = (
        each._update(each.learners["shared"], rollouts, EpisodeStats()) for each in (hosted, plain)
    )
    assert found["shared"] == pytest.approx(expected["shared"], rel=0.02, abs=2e-3)


@needs_vmas
def test_mappo_on_vmas_is_sampled_there(build, gpu):
    args = {"scenario": "navigation", "num_envs": 10, "n_agents": 2, "max_steps": 3}
    config = {"preset": "mappo", "training": {"train_batch_size": 40, "num_epochs": 1}}
    config["env"] = {"source": "vmas:make_env", "args": args | {"device": "cuda"}}
    trainer = build(config, gpus=1, paths="planned")
    result = trainer.step().row()
    assert result["episode_len_mean"] == 3 and not warned(result, "fast path")
    assert sample(trainer, 10)["shared"].store["critic_view"].is_cuda


def test_a_mask_that_allows_nothing_there_names_its_agent(build, gpu):
    trainer = build(rich({}, mode="SAME_STEP", allows_nothing=True), gpus=1, paths=SAMPLING)
    with pytest.raises(
        SamplingFault, match=r"agent_0, world 0, step .: action_mask allows nothing"
    ):
        sample(trainer, 1640)


@pytest.mark.parametrize("normalize", [False, True])
def test_a_nan_observation_there_names_its_agent(build, gpu, normalize):
    config = tensors(mode="NEXT_STEP", fault="nan")
    config["env"]["normalize"] = normalize
    with pytest.raises(SamplingFault, match="agent_1, world 2: an observation held NaN"):
        sample(build(config, gpus=1, paths=SAMPLING), 1640)


def test_the_end_of_a_batch_there_is_no_termination_even_if_a_time_limit_is(build, gpu):
    config = tensors()
    config["env"]["time_limit"] = "terminal"
    columns = sample(build(config, gpus=1, paths=SAMPLING), 12)["shared"].columns
    # In three steps, worlds 0 and 1 end, and all but world 1 are then under way.
    assert (columns["terminateds"].sum(), columns["truncateds"].sum()) == (2 * 2, 2 * 3)


@pytest.mark.parametrize(("algorithm", "continuous"), [("PPO", True), ("APPO", False)])
def test_it_learns_there_with_the_environments_settings(build, gpu, algorithm, continuous):
    config = tensors(algorithm, continuous=continuous, num_envs=12)
    config["env"] |= {"normalize": True, "agent_id": True, "team_reward": "mean"}
    trainer = build(config, gpus=1, paths="planned")
    assert not warned(train_until(trainer, 5.3), "fast path")
    stats = trainer.policy_weights().observation_stats["shared"]
    np.testing.assert_allclose(stats.mean[[0, 2]] * 8, [1.5, 0], atol=0.15)
    np.testing.assert_allclose(stats.deviation[[0, 2]] * 8, [1.25**0.5, 1], atol=0.05)


@pytest.mark.parametrize("has_state", [None, False, True])
def test_a_step_of_sampling_there_copies_nothing_to_the_host(build, gpu, has_state):
    config = tensors(mode="SAME_STEP")
    if has_state is not None:
        config = rich(MEMORY, mode="SAME_STEP", has_state=has_state)

    def waits(paths, steps):
        trainer = build(config, gpus=1, paths=paths)
        sample(trainer)
        with gpu.counting_waits() as found:
            sample(trainer, steps)
        return len(found)

    assert waits(SAMPLING, 80) == waits(SAMPLING, 40) and waits(ACTING, 80) > waits(ACTING, 40)


def test_an_evaluation_that_seeds_the_gpu_does_not_rewind_training(build, real_gpu):
    batches = []
    for evaluation in ({}, {"every": 1, "episodes": 1}):
        trainer = build(tensors() | {"evaluation": evaluation}, gpus=1, paths=SAMPLING)
        trainer.step()
        batches.append(sample(trainer)["shared"].store["obs"].cpu().numpy())
    np.testing.assert_array_equal(*batches)


def test_sampling_that_differs_there_goes_back_to_the_host(build, gpu, monkeypatch):
    from harness.backends.torch.tensor_policy import TensorPolicy

    monkeypatch.setattr(TensorPolicy, "_decoder", lambda *_: lambda rows: rows.reshape(-1))
    result = build(tensors(), gpus=1, paths=SAMPLING).step().row()
    assert warned(result, "sampling on the GPU, as its observations or")
    assert result["env_steps"] == 120
