# Needs `pip install open-spiel`.
preset: selfplay
env:
  source: poker.py:Poker
  args: {game: kuhn_poker}
stop: {env_steps: 800_000}
