# Needs the package box2d.
preset: standard
env: {source: LunarLander-v3}
stop: {env_steps: 500_000}
