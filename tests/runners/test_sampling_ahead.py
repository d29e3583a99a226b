"""Runners that begin the next batch while the learner learns."""

import numpy as np
import pytest

from harness import TrialError
from harness.runners import remote
from harness.runners.worker import Evaluation
from harness.sampling import rollout as c
from tests.backends.support import settings
from tests.support import warned

pytestmark = pytest.mark.ray


def paced(build, batch=16, envs=1, ahead=0.25, options=None, **args):
    config = settings("paced.py:Paced", args=args, train_batch_size=batch, lr=0.05)
    config["stop"] = {"iterations": 1000}
    config["rllib"] = config.get("rllib", {}) | {"env_runners": options or {}}
    return build(config, env_runners=2, envs_per_runner=envs, sample_ahead=ahead)


def sampled(trainer):
    return trainer.runners.sample(trainer.policy_weights())


def seen(sample):
    """The runner and the step of each row."""
    return np.rint(1000 * sample.rollouts["shared"].columns[c.OBS]).astype(int).T


def test_the_first_steps_are_an_update_old_and_the_learner_knows_by_how_much(build):
    trainer = paced(build, length=8)
    trainer.step()
    rollout, learner = sampled(trainer).rollouts["shared"], trainer.learners["shared"]
    now = learner.evaluate(learner.load({"shared": rollout}))["shared"][c.TARGET_LOGP]
    is_old = np.abs(now - rollout.columns[c.LOGP]) > 1e-4
    assert is_old.tolist() == ([True] * 2 + [False] * 6) * 2
    assert rollout.columns[c.TRUNCATED].tolist() == ([False] * 7 + [True]) * 2


def test_a_seed_repeats(build, monkeypatch):
    monkeypatch.setattr(remote, "IDLE_SECONDS", 1000)
    weights = []
    for _ in range(2):
        trainer = paced(build, batch=17, envs=2, ahead=1)
        assert [trainer.step().env_steps for _ in range(3)] == [17, 34, 51]
        weights.append(trainer.policy_weights().weights)
        trainer.close()
    np.testing.assert_equal(*weights)


def test_a_slow_runner_holds_up_nobody_is_reported_and_loses_nothing(build, tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "IDLE_SECONDS", 0.1)
    monkeypatch.setattr(remote, "LATE_SECONDS", 0)
    trainer = paced(build, batch=17, gate=str(gate := tmp_path / "gate"))
    trainer.step()
    gate.touch()
    results = [trainer.step().row() for _ in range(3)]
    assert [each["env_steps"] for each in results] == [34, 51, 68]
    assert all(each["runners_overtake"] for each in results)
    assert warned(results[-1], "Runner 2 has not answered")

    gate.unlink()
    while 2 not in (rows := seen(sample := sampled(trainer)))[0]:
        pass
    # It goes on where it was, and its episodes count.
    assert rows[1][rows[0] == 2][:8].tolist() == [0, 1, 2, 3] * 2
    assert sum(each.total == 8 for each in sample.episode_stats.episodes) >= 2


def test_copies_that_are_in_step_spread_out_over_the_episode(build, monkeypatch):
    monkeypatch.setattr(remote, "IDLE_SECONDS", 1000)
    trainer = paced(build, envs=2, ahead=0, length=20)
    samples = [sampled(trainer) for _ in range(7)]
    assert seen(samples[4])[1][::4].tolist() == [16] * 4
    assert sorted(seen(samples[6])[1][::4]) == [4, 9, 14, 19]
    assert [each.episode_stats.env_steps for each in samples] == [16] * 7


def test_complete_episodes_are_not_cut_to_spread_the_copies_out(build):
    trainer = paced(build, ahead=0, length=40, options={"batch_mode": "complete_episodes"})
    assert [sampled(trainer).episode_stats.env_steps for _ in range(3)] == [80] * 3


def test_a_runner_that_cannot_start_beside_a_slow_one_gets_advice(build):
    with pytest.raises(TrialError, match=r"(?s)no licence.*set resources\.env_runners"):
        paced(build, licences=1, pause=0.2).step()


def test_the_time_limit_holds_for_sampling_ahead_of_an_evaluation(build):
    trainer = paced(build, pause=1, pauses_after=8, ahead=1, options={"sample_timeout_s": 3})
    trainer.step()
    with pytest.raises(TrialError, match="sample_timeout_s"):
        trainer.runners.evaluate(Evaluation(2), trainer.policy_weights())


def test_runners_that_cannot_evaluate_leave_it_to_the_learner_for_one_fault(build):
    trainer = paced(build, licences=2)
    trainer.step()
    for _ in range(3):
        assert len(trainer.runners.evaluate(Evaluation(4), trainer.policy_weights())) == 4
    assert trainer.runners.drain_status()["faults"] == 1


def test_a_fault_in_sampling_ahead_is_counted_and_made_up_for(build):
    trainer = paced(build, fails_at=9)
    results = [trainer.step().row() for _ in range(2)]
    assert (results[1]["env_steps"], results[1]["faults"]) == (32, 1)
    assert "lost its socket" in results[1]["fault"]


def test_closing_does_not_wait_for_a_batch_that_is_not_needed(build, tmp_path):
    trainer = paced(build, batch=400, ahead=1, pause=0.2, pauses_after=200, folder=str(tmp_path))
    trainer.step()
    trainer.close()
    assert sorted(each.name for each in tmp_path.glob("closed *")) == ["closed 1", "closed 2"]


def test_runners_share_an_evaluation_in_copies_with_numbers_of_their_own(build):
    trainer = paced(build)
    trainer.step()
    episodes = trainer.runners.evaluate(Evaluation(5), trainer.policy_weights())
    assert [each.total for each in episodes] == [12, 12, 12, 16, 16]
    assert seen(sampled(trainer))[1].tolist() == [0, 1, 2, 3] * 4
