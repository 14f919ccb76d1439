"""The built-in problems."""

import math
from collections.abc import Callable

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from ..runtime import require_count
from .problem import Problem


def tanh(hidden: int = 15, *, truth: str = "random", seed: int = 0) -> Problem:
    """`y = tanh(x @ b) @ a + N(0, 1)`, with x uniform on (-1, 1) and standard normal priors.

    Args:
        hidden: The number of units.
        truth: `"random"` for standard normal true weights, or `"zero"`.
        seed: The seed of the true weights.
    """
    hidden = require_count("hidden", hidden)
    if truth not in ("random", "zero"):
        raise ValueError(f"truth must be 'random' or 'zero', not {truth!r}")
    true_b, true_a = torch.randn(2, hidden, generator=torch.Generator().manual_seed(seed))
    true_a = true_a * (truth == "random")

    def model(x: Tensor, y: Tensor | None = None) -> None:
        b = pyro.sample("b", dist.Normal(0.0, 1.0).expand([1, hidden]).to_event(2))
        a = pyro.sample("a", dist.Normal(0.0, 1.0).expand([hidden, 1]).to_event(2))
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(torch.tanh(x @ b) @ a, 1.0).to_event(1), obs=y)

    def true_distribution(x: Tensor) -> dist.Distribution:
        return dist.Normal(torch.tanh(x * true_b) @ true_a[:, None], 1.0).to_event(1)

    def simulate(n: int) -> tuple[Tensor, Tensor]:
        x = torch.rand(n, 1) * 2 - 1
        return x, true_distribution(x).sample()

    root = math.isqrt(hidden)
    return Problem(
        model,
        simulate,
        true_log_prob=lambda x, y: true_distribution(x).log_prob(y),
        rlct=(hidden + root**2 + root) / (4 * root + 2) if truth == "zero" else None,
    )


PROBLEMS: dict[str, Callable[[], Problem]] = {
    "tanh": tanh,
    "tanh_zero": lambda: tanh(truth="zero"),
}
"""What the command accepts by name."""
