"""Where a run came from, and how two runs differ."""
