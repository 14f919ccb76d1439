"""Real log canonical thresholds in closed form, each with its multiplicity."""

import math


def tanh_threshold(hidden: int) -> tuple[float, int]:
    """For a tanh network of one input and one output, whose true function is zero."""
    root = math.isqrt(hidden)
    return (hidden + root**2 + root) / (4 * root + 2), 2 if root**2 == hidden else 1


def reduced_rank_threshold(inputs: int, hidden: int, outputs: int, rank: int) -> tuple[float, int]:
    """For a product of two matrices, whose true value has `rank` (Aoyagi and Watanabe, 2005)."""
    if inputs + hidden < outputs + rank:
        return (hidden * (inputs - rank) + outputs * rank) / 2, 1
    if outputs + hidden < inputs + rank:
        return (hidden * (outputs - rank) + inputs * rank) / 2, 1
    inner, outer = hidden + rank, inputs + outputs
    if outer < inner:
        return inputs * outputs / 2, 1
    odd = (inner + outer) % 2
    return (2 * inner * outer - (inputs - outputs) ** 2 - inner**2 + odd) / 8, 1 + odd
