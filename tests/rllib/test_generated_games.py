"""RLlib's sampler on generated environments, which raise on a masked action."""

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from tests.backends.support import sample
from tests.envs.test_generated import games
from tests.support import case


@pytest.mark.ray
@settings(
    max_examples=5,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
    phases=[Phase.generate],
)
@given(games(), st.integers(2, 12), st.booleans(), st.booleans())
def test_every_reward_is_credited_once(build, framework, game, steps, has_hooks, has_memory):
    source, args = game
    config = {
        "env": {"source": source, "args": args, "normalize": False},
        "model": {"fcnet_hiddens": [4], "rnn": "gru" if has_memory else None},
        "training": {"train_batch_size": steps},
    }
    if has_hooks:
        config["rllib"] = {"callbacks": {"callbacks_class": case("callbacks.py:PerEpisode")}}
    trainer = build(config, sampler="rllib", eager=True)
    column = trainer.spec.layout.policies["shared"].observations.span_of("number").start
    credited = []
    for _ in range(40 // steps):
        for rollout in sample(trainer, steps).values():
            numbers = rollout.columns["obs"][:, column].tolist()
            credited += zip(numbers, rollout.columns["rewards"].tolist(), strict=True)
    (adapter,) = trainer.runners.local_worker.live_envs()
    owed = getattr(adapter.env, "game", adapter.env).owed
    assert len(credited) == len(dict(credited))
    assert dict(credited) == pytest.approx({n: owed[n] for n, _ in credited}, rel=1e-6, abs=0)
    # Only each agent's last two actions may still be on their way.
    assert len(credited) >= len(owed) - 2 * args["agents"]
