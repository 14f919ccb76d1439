"""One file a library. Each job runs in a process of its own, with imports not timed.

The functions of the wide table take a `Task` and a setting, and return `run(n)`, which does the
work `n` times and may return how many steps that made.
"""
