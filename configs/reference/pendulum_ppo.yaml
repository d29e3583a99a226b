# RLlib's learning test: two Pendulums with a policy each. `stop` holds its pass mark and budget.
name: pendulum-ppo
preset: rllib
algorithm: PPO
env:
  source: ray.rllib.examples.envs.classes.multi_agent:MultiAgentPendulum
  args: {num_agents: 2}
  normalize: true
policies: per_agent
model:
  fcnet_activation: relu
training:
  lr: 2e-4
  gamma: 0.95
  lambda: 0.5
  train_batch_size: 1024
  minibatch_size: 128
stop: {return: -600, env_steps: 500_000}
