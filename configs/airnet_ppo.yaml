# airnet at full size: 500 agents, and 50,000 rows an iteration.
name: airnet-ppo
preset: standard
env:
  source: airnet
  args: {aircraft: 460, stations: 40, max_steps: 100}
policies:
  stations: {agents: "bs_*"}
  aircraft: {agents: "ac_*"}
stop: {iterations: 300}
evaluation: {every: 25, episodes: 4}
