"""Tests whether copies of an environment disturb each other from separate processes.

They do if they have a fixed port or file. One copy plays alone, and then in step with one in a
fork. They have the indices of two runners.
"""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from multiprocessing import connection

from harness.config import Experiment
from harness.envs.layout import EnvLayout
from harness.envs.schedule import EnvSchedule, training_variants
from harness.probing.random_play import Player, Trace, differences, fixed_chance, limited
from harness.processes import keeper, last_words

STEPS, SECONDS = 20, 0.2
_SECONDS_TO_ANSWER, _SECONDS_TO_CLOSE = 20, 4


def clashes_across_processes(experiment: Experiment, layout: EnvLayout) -> bool:
    """Call it while this process has no copy. What cannot be decided counts as no clash."""

    def player(index: int) -> closing[Player]:
        adapter = EnvSchedule(experiment, training_variants(experiment)[0], index, 2).make(0)
        return closing(Player(experiment, layout.without_critics(), adapter))

    def trace(steps: int, seconds: float, between: Callable[[], object] = bool) -> Trace:
        with fixed_chance(0, ()), player(1) as first:
            found = Trace()
            for polled in limited(first.play(), steps, seconds):
                found.append(polled)
                between()
            return found

    with suppress(Exception):
        alone = trace(STEPS, SECONDS)
        is_repeatable = not differences(alone, trace(len(alone), _SECONDS_TO_ANSWER))
        with _stepping_in_a_fork(lambda: player(2)) as step:
            step()
            try:
                beside = trace(len(alone), _SECONDS_TO_ANSWER, step)
            except Exception:
                return True
        return is_repeatable and bool(differences(alone, beside))
    return False


@contextmanager
def _stepping_in_a_fork(make: Callable[[], closing[Player]]) -> Iterator[Callable[[], None]]:
    """Yields a function that takes one step there, and raises if that fails."""
    ours, theirs = connection.Pipe()
    last_words.flush_streams()  # Or the fork would write their buffers too.
    if not (pid := keeper.fork()):
        try:
            with make() as player:
                polls = iter(player.play(1))
                while theirs.recv():
                    theirs.send(bool(next(polls)))
        finally:
            last_words.exit_quietly(0)
    theirs.close()

    def step() -> None:
        ours.send(True)
        if not ours.poll(_SECONDS_TO_ANSWER):
            raise TimeoutError
        ours.recv()

    try:
        yield step
    finally:
        with closing(ours), suppress(OSError):
            ours.send(False)
            ours.poll(_SECONDS_TO_CLOSE)
        keeper.end(pid)
