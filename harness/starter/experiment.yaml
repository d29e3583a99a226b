# yaml-language-server: $schema=experiment.schema.json
name: rendezvous
preset: standard              # PPO, with values that need no tuning on most tasks

env:
  source: rendezvous.py:Rendezvous    # FILE.py:CLASS, from this file's folder
  args: {robots: 3, size: 8, max_steps: 15}

policies: shared              # one network for all agents; `per_agent` gives each its own
score: info/success           # picks the best checkpoint, and ranks the trials of a sweep
stop: {iterations: 30}
