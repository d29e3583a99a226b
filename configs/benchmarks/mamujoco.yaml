# Needs the package gymnasium-robotics.
preset: mappo
env:
  source: gymnasium_robotics.envs.multiagent_mujoco.mamujoco_v1
  args: {scenario: HalfCheetah, agent_conf: 2x3}
stop: {env_steps: 2_000_000}
