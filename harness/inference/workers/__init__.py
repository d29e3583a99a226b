"""The processes that play episodes, for the final evaluation, `evaluate` and `tournament`.

They are forks of a process that runs no user code, and so inherit no simulator or thread.
`scheduler` gives `tasks` to each `process`, and `count` decides how many processes there are.
"""
