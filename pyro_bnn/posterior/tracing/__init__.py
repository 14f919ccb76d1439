"""Graphs of whole ATen operators: recorded from torch code, run again, and made into modules.

`compile` records the smallest operators, for XLA. Here a layer stays one node, and the graph runs
in torch.
"""
