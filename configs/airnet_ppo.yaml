# airnet at full size: 500 agents, and 50,000 rows an iteration.
name: airnet-ppo
preset: standard
env:
  source: airnet
  args: {aircraft: 460, stations: 40, max_steps: 100}
policies:
  stations: {agents: "bs_*"}
  aircraft: {agents: "ac_*", training: {num_minibatches: 24}}  # Of about 2,000 rows each.
# A link pays at once, so a short horizon leaves out most of the noise from the other agents.
training: {gamma: 0.8, lambda: 0.3}
stop: {iterations: 300}
evaluation: {every: 25, episodes: 4}
