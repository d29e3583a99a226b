# Needs the package highway-env.
preset: standard
env: {source: "highway_env:highway-fast-v0"}
training: {train_batch_size: 256}  # The preset's would take a minute an iteration.
