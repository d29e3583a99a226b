# MAPPO (Yu et al., 2022), for a team whose agents cooperate and whose ids are a closed set.
extends: standard.yaml
env:
  agent_id: true
  team_reward: sum
model:
  critic: central
