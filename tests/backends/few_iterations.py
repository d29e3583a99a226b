"""A program: trains each case for a few iterations, and prints the statistics as JSON.

Usage: few_iterations.py FRAMEWORK. Each framework has its own environment, so this is how a test
in one sees what the other does.
"""

import json
import sys

from harness import backends
from harness.config.document import Document
from harness.config.loading import expand
from harness.learning.losses import Losses
from harness.plan.resources import TrialPlan
from harness.plan.trial import TrialSpec
from harness.probing.probe import probe_env
from tests.backends.support import LSTM, settings

TRAINING = {"lr": 3e-3, "train_batch_size": 24, "minibatch_size": 40, "use_kl_loss": True}
ATTENTION = {"encoder": "attention", "attention_size": 4, "critic": "central"}
MODERN = {"layer_norm": True, "init": "orthogonal", "max_seq_len": 3}
CASES = {
    "mixed actions": ("tasks.py:Varied", "PPO", {"actions": "mixed", "masked": True}, {}),
    "lstm": ("tasks.py:Varied", "APPO", {"actions": "multi_discrete"}, LSTM | {"max_seq_len": 3}),
    "gru": ("tasks.py:Varied", "PPO", None, {"rnn": "gru", "lstm_cell_size": 8} | MODERN),
    "attention": ("teamwork.py:Tallest", "APPO", None, ATTENTION),
    "convolution": ("tasks.py:Spot", "PPO", None, {"conv_filters": [[3, 3, 2], [4, 3, 2]]}),
}


def train(framework):
    results = {}
    for name, arguments in CASES.items():
        config = settings(*arguments, **TRAINING) | {"framework": framework}
        experiment = expand(Document(config)).experiment
        trainer = backends.build_trainer(
            TrialSpec(experiment, probe_env(experiment), TrialPlan(), 5)
        )
        reports = [trainer.step().row()["policies"]["shared"] for _ in range(3)]
        results[name] = [
            each.get(key, 0) for each in reports for key in (*Losses._fields, "return_mean")
        ]
    return results


if __name__ == "__main__":
    print(json.dumps(train(sys.argv[1])))
