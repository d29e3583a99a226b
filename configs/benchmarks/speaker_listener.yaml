preset: mappo
env:
  source: mpe2.simple_speaker_listener_v4
policies: per_agent  # The two agents have different spaces.
stop: {env_steps: 600_000}
