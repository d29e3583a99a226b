# Needs `pip install open-spiel`.
preset: selfplay
env:
  source: poker.py:Poker
  args: {game: kuhn_poker}
evaluation: {explore: true}  # A poker player must be unpredictable.
stop: {env_steps: 400_000}
