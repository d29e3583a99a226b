"""PPO and APPO in plain Python and NumPy. Start at trainer.py. Nothing here imports Ray."""
