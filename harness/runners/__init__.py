"""The processes that sample, and how the trainer asks them for a batch."""

LIGHT_RUNTIME = "HARNESS_LIGHT_RUNTIME"
"""The variable in which a private Ray gives the runtime environment, as JSON, of a worker that
comes from a process that has imported no framework."""
