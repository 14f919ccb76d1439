"""One file a library. Each job runs in a process of its own, with imports not timed."""
