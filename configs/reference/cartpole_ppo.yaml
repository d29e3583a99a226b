# RLlib's learning test: two CartPoles with a policy each. `stop` holds its pass mark and budget.
name: cartpole-ppo
preset: rllib
algorithm: PPO
env:
  source: ray.rllib.examples.envs.classes.multi_agent:MultiAgentCartPole
  args: {num_agents: 2}
policies: per_agent
model:
  fcnet_hiddens: [32]
  fcnet_activation: linear
  vf_share_layers: true
training:
  lr: 3e-4
  num_epochs: 6
  vf_loss_coeff: 0.01
stop: {return: 900, env_steps: 400_000}
