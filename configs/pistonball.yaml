# PettingZoo's pistonball from pixels, with SuperSuit's wrappers and no Python of yours.
preset: standard
env:
  source: pettingzoo.butterfly.pistonball_v6
  args: {render_mode: rgb_array}  # Without it, the picture that the pistons see is never redrawn.
  wrappers:
    - {source: "supersuit:color_reduction_v0", args: {mode: B}}
    - {source: "supersuit:resize_v1", args: {x_size: 42, y_size: 42}}
  frame_stack: 4
stop: {env_steps: 30_000}
