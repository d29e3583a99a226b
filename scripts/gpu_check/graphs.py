"""A program: times PyTorch's update on the GPU with and without CUDA graphs, and prints JSON."""

import json
import statistics
import sys
import time
from typing import Any

from harness.algorithms.interfaces import Coefficients
from harness.algorithms.minibatches import Minibatches
from scripts.gpu_check.update import CASES, ENTROPY, KL, LEARNING_RATE, Update, build, record

EPOCHS, REPEATS = 8, 5


def milliseconds(learner: Any, update: Update) -> float:
    """The median time of a gradient step, with its share of the upload and of the capture."""
    minibatches = Minibatches(*(each.repeat(EPOCHS, axis=0) for each in update.minibatches))
    times = []
    for _ in range(REPEATS):
        learner.set_state(update.before)
        started = time.perf_counter()
        # It returns the losses as numbers, so the GPU has finished.
        learner.update(update.batch, minibatches, Coefficients(LEARNING_RATE, ENTROPY, KL))
        times.append(time.perf_counter() - started)
    return round(1000 * statistics.median(times) / len(minibatches.indices), 3)


def main() -> None:
    figures = {}
    for case in CASES:
        trainer = build(case, "torch", gpus=1)
        learner: Any = list(trainer.learners.values())[-1]
        update = record(trainer)
        figures[case] = {"graph_ms": milliseconds(learner, update)}
        if not learner.graphs.replays or learner.graph_failure:
            sys.exit(f"No CUDA graph was used for {case}: {learner.graph_failure}.")
        learner.graphs = None
        figures[case]["plain_ms"] = milliseconds(learner, update)
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
