"""Sampling with several runners."""

import numpy as np
import pytest
import ray

from harness import TrialError
from harness.sampling import rollout as c
from tests.backends.support import LSTM, only_on, settings
from tests.support import case, warned


@pytest.mark.parametrize(("algorithm", "model"), [("PPO", LSTM), ("APPO", {})])
@pytest.mark.ray
def test_parts_are_merged_and_normalisers_pooled(build, framework, algorithm, model):
    config = settings("teamwork.py:Own", algorithm, model=model, train_batch_size=40)
    config["env"]["normalize"] = True
    trainer = build(config, env_runners=2, sample_ahead=int(algorithm == "APPO"))
    result = trainer.step().row()
    # Each runner plays five episodes of four agents and four steps, at a wage of 1 or 2.
    assert (result["env_steps"], result["episodes"], result["return_mean"]) == (40, 10, 24)
    assert (result["policies"]["shared"]["rows"], result["live_runners"]) == (160, 2)
    pooled = trainer.snapshot().policies["shared"]["normalizer"]
    # An episode has five observations, and each runner has begun its sixth.
    assert pooled["count"] == 2 * 4 * (5 * 5 + 1)
    assert (*pooled["mean"], *pooled["squares"] / pooled["count"]) == pytest.approx((1.5, 0.25))

    merged = trainer.runners.sample(trainer.policy_weights()).rollouts["shared"]
    assert merged.columns[c.REWARDS].tolist() == [1] * 80 + [2] * 80
    assert merged.columns[c.TRUNCATED].tolist() == [False, False, False, True] * 40
    if model:
        assert merged.seq_lens.tolist() == [4] * 40 and len(merged.states[0]) == 40
        # Each now standardises by what both have seen.
        assert merged.columns[c.OBS][[40, 120], 0] == pytest.approx([-1, 1], abs=0.3)


@pytest.mark.parametrize("ahead", [0, 1])
@pytest.mark.ray
def test_runners_that_are_lost_together_are_one_fault(build, ahead):
    config = settings("tasks.py:Steady", train_batch_size=48)
    trainer = build(config | {"recovery": {"restarts": 1}}, env_runners=3, sample_ahead=ahead)
    trainer.step()
    for runner in list(trainer.runners.pool.live.values())[1:]:
        ray.kill(runner)
    results = [trainer.step().row() for _ in range(3)]
    assert sum(result.get("faults", 0) for result in results) == 1
    assert [result["env_steps"] for result in results] == [96, 144, 192]

    ray.kill(trainer.runners.pool.live[1])
    with pytest.raises(TrialError, match="Gave up after 1 restarts"):
        [trainer.step().row() for _ in range(3)]


def draws(trainer):
    parts = trainer.runners._sample_parts(trainer.policy_weights())
    rows = (each.rollouts["shared"].columns for each in parts)
    return [(each[c.OBS][:8, 0], each[c.OBS][:8, 1], each[c.ACTIONS]) for each in rows]


@pytest.mark.ray
def test_no_two_runners_seeds_or_starts_share_a_global_stream(build):
    config, found = settings("teamwork.py:Lottery"), []
    for seed, runners, first_iteration in ((0, 2, 0), (1, 1, 0), (1, 1, 5), (1, 1, 0)):
        trainer = build(config, seed, first_iteration, env_runners=runners, sampler="rllib")
        found += draws(trainer)
        trainer.algorithm.stop()
    *distinct, repeated = found
    for stream in range(3):
        assert len({each[stream].tobytes() for each in distinct}) == 4
    np.testing.assert_equal(repeated, distinct[2])


def test_a_batch_before_the_process_is_given_up_ends_its_episodes(build):
    config = settings("teamwork.py:Long", args={"length": 100}, train_batch_size=40)
    trainer = build(config, finish_episodes_every=2)
    results = [trainer.step().row() for _ in range(2)]
    assert [(each["env_steps"], each["return_mean"]) for each in results] == [
        (40, None),
        (100, 400),
    ]


def test_episodes_that_do_not_end_are_cut_and_reported(build):
    config = settings("teamwork.py:Endless", train_batch_size=40)
    result = build(config, finish_episodes_every=1).step().row()
    assert result["env_steps"] == 200 and warned(result, "rounds cut episodes short")


def test_a_custom_module_samples_on_one_thread(build, framework):
    only_on(framework, "torch")
    import torch

    model = {"custom": case("torch_code.py:Plain"), "custom_model_config": {"width": 4}}
    trainer, seen = build(settings("tasks.py:Spot", model=model), learner_threads=2), set()
    module = trainer.runners.local_worker.models["shared"].module
    module.pi.register_forward_hook(lambda *_: seen.add(torch.get_num_threads()))
    trainer.step()
    assert (seen, torch.get_num_threads()) == ({1}, 2)
