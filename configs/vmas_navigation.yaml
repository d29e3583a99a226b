# A batched environment: three agents steer to their goals, in 120 worlds that step as tensors.
# On a GPU, add --set env.args.device=cuda --set env.args.num_envs=4096
preset: standard
framework: torch
env:
  source: vmas:make_env
  args: {scenario: navigation, n_agents: 3, shared_rew: false, max_steps: 100, num_envs: 120}
stop: {env_steps: 300_000}
