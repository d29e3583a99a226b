# RLlib's learning test: two CartPoles with a policy each. `stop` holds its pass mark and budget.
name: cartpole-appo
preset: rllib
algorithm: APPO
env:
  source: ray.rllib.examples.envs.classes.multi_agent:MultiAgentCartPole
  args: {num_agents: 2}
policies: per_agent
model:
  vf_share_layers: true
training:
  vf_loss_coeff: 0.005
  entropy_coeff: 0
stop: {return: 700, env_steps: 2_000_000}
checkpoint: {every: 200}
