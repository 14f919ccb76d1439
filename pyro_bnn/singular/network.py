"""The network without biases that every built-in problem fits, and simulates from."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from ..runtime import require_positive
from .problem import Problem


def network_problem(
    widths: Sequence[int],
    truth: Sequence[Tensor],
    activation: Callable[[Tensor], Tensor],
    draw_inputs: Callable[[int], Tensor],
    *,
    name: str,
    noise: float = 1.0,
    threshold: tuple[float, int] | None = None,
) -> Problem:
    """`y = activation(x @ b) @ a + N(0, noise²)`, with standard normal priors.

    With several hidden layers, the sites before `a` are `b1`, `b2` and so on.

    Args:
        widths: Those of the model: its inputs, each hidden layer, and its outputs.
        truth: The true matrices, whose hidden layers may be narrower than the model's.
        threshold: The real log canonical threshold and its multiplicity, where they are known.
    """
    require_positive("noise", noise)
    hidden = ["b"] if len(widths) == 3 else [f"b{i}" for i in range(1, len(widths) - 1)]
    shapes = dict(zip([*hidden, "a"], pairwise(widths), strict=True))

    def likelihood(x: Tensor, weights: Sequence[Tensor]) -> dist.Distribution:
        features = x
        for b in weights[:-1]:
            features = activation(features @ b)
        return dist.Normal(features @ weights[-1], float(noise)).to_event(1)

    def model(x: Tensor, y: Tensor | None = None) -> None:
        weights = [
            pyro.sample(site, dist.Normal(0.0, 1.0).expand(shape).to_event(2))
            for site, shape in shapes.items()
        ]
        with pyro.plate("data", len(x)):
            pyro.sample("y", likelihood(x, weights), obs=y)

    def simulate(n: int) -> tuple[Tensor, Tensor]:
        x = draw_inputs(n)
        return x, likelihood(x, truth).sample()

    def true_log_prob(x: Any, y: Any) -> Tensor:
        x, y = torch.as_tensor(x), torch.as_tensor(y)
        return likelihood(x, [weight.to(x) for weight in truth]).log_prob(y)

    rlct, multiplicity = threshold or (None, None)
    return Problem(
        model,
        simulate,
        true_log_prob=true_log_prob,
        rlct=rlct,
        multiplicity=multiplicity,
        name=name,
    )


def true_weights(truth: Any, widths: Sequence[int], named: dict[str, list[Tensor]]) -> list[Tensor]:
    """The matrices that `truth` names, or else those that it holds, which must fit `widths`."""
    if isinstance(truth, str) and truth in named:
        return named[truth]
    if not isinstance(truth, tuple | list):
        options = ", ".join(map(repr, named))
        raise ValueError(f"truth must be {options} or a sequence of matrices, not {truth!r}")
    weights = [torch.as_tensor(w).detach().to(torch.get_default_dtype(), copy=True) for w in truth]
    shapes, expected = [tuple(weight.shape) for weight in weights], list(pairwise(widths))
    if shapes != expected:
        raise ValueError(f"the true matrices must have the shapes {expected}, not {shapes}")
    if not all(weight.isfinite().all() for weight in weights):
        raise ValueError("the true weights must be finite")
    return weights


def normal_weights(widths: Sequence[int], seed: int) -> list[Tensor]:
    """Standard normal matrices for a network of `widths`."""
    shapes = list(pairwise(widths))
    sizes = [rows * columns for rows, columns in shapes]
    flat = torch.randn(sum(sizes), generator=torch.Generator().manual_seed(seed))
    return [part.reshape(shape) for part, shape in zip(flat.split(sizes), shapes, strict=True)]
