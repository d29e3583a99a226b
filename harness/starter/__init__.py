"""The files that `harness init` copies into a new project."""
