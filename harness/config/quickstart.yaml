# What `harness train` runs when it is given no file.
name: quickstart
preset: standard
env:
  source: airnet
  args: {aircraft: 16, stations: 2}
policies:
  stations: {agents: "bs_*"}
  aircraft: {agents: "ac_*"}
baselines:
  greedy: harness.envs.airnet:greedy
stop: {iterations: 60}
