"""RLlib's Algorithm and runners, as thin shells round the trainer and the rollout worker.

They start remote runners, and let users' callbacks and connectors work. RLlib's private names are
used only in this package. tests/rllib/test_rllib_defects.py shows why each is needed.
"""
