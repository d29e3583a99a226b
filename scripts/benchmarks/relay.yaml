# A simulator as users write them. Its scripted heuristic connects 0.70 of the aircraft.
preset: standard
env: {source: relay.py:Relay}
policies:
  stations: {agents: "bs_*"}
  aircraft: {agents: "ac_*"}
score: info/connected
stop: {env_steps: 25_000}
