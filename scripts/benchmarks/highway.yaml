# Needs the package highway-env.
preset: standard
env: {source: "highway_env:highway-fast-v0"}
