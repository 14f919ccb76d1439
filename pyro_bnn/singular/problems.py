"""The built-in problems.

Each takes its true weights by name, or as matrices in the shapes of the model's sites.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ..runtime import require_count, require_positive
from .network import network_problem, normal_weights, true_weights
from .problem import Problem
from .thresholds import reduced_rank_threshold, tanh_threshold

Truth = str | Sequence[Any]


def tanh(hidden: int = 15, *, truth: Truth = "random", seed: int = 0) -> Problem:
    """`y = tanh(x @ b) @ a + N(0, 1)`, with x uniform on (-1, 1) and standard normal priors.

    Args:
        hidden: The number of units.
        truth: `"random"` for standard normal true weights, `"zero"`, or the matrices `(b, a)`.
        seed: The seed of the true weights.
    """
    widths = _widths(1, [hidden], 1)
    b, a = normal_weights(widths, seed)
    b, a = true_weights(truth, widths, {"random": [b, a], "zero": [b, a * 0]})
    return network_problem(
        widths,
        [b, a],
        torch.tanh,
        lambda n: torch.rand(n, 1) * 2 - 1,
        name="tanh",
        threshold=None if (b.T * a).any() else tanh_threshold(widths[1]),
    )


def two_weight(*, a: float = 0.0, b: float = 0.0) -> Problem:
    """`tanh` with one unit, `y = a * tanh(b * x) + N(0, 1)`, at the true weights `a` and `b`.

    The truth is on the singular set if either is zero. Elsewhere the model is regular, but for the
    mirror image `(-a, -b)`.
    """
    problem = replace(tanh(1, truth=([[b]], [[a]])), name="two_weight")
    return replace(problem, rlct=1.0, multiplicity=1) if problem.rlct is None else problem


def reduced_rank(hidden: int = 2, **options: Any) -> Problem:
    """`y = x @ b @ a + noise`: `deep_linear` with one hidden layer, whose threshold is known."""
    return replace(deep_linear([hidden], **options), name="reduced_rank")


def deep_linear(
    hidden: Sequence[int] = (2, 2),
    *,
    inputs: int | None = None,
    outputs: int | None = None,
    rank: int | None = None,
    truth: Truth = "identity",
    input_scale: float = 1.0,
    factor_scale: float = 1.0,
    noise: float = 1.0,
    seed: int = 0,
) -> Problem:
    """`y = x @ b1 @ b2 ... @ a + N(0, noise²)`, with normal x and standard normal priors.

    Args:
        hidden: The width of each hidden layer.
        inputs: By default three more than the first hidden layer has units.
        outputs: By default as many as the last hidden layer has units.
        rank: That of the true product. By default the largest that the model can express.
        truth: `"identity"` for identity matrices, the first of them above rows of ones; `"random"`
            for standard normal factors; or the matrices themselves.
        input_scale: The standard deviation of x.
        factor_scale: What each true matrix is multiplied by.
        noise: The standard deviation of the noise, which the model knows.
        seed: The seed of the true weights.
    """
    if not isinstance(hidden, Sequence) or not hidden:
        raise ValueError(f"hidden must list the width of each hidden layer, not {hidden!r}")
    hidden = [require_count("hidden", width) for width in hidden]
    inputs = hidden[0] + 3 if inputs is None else inputs
    widths = _widths(inputs, hidden, hidden[-1] if outputs is None else outputs)
    require_positive("input_scale", input_scale)
    require_positive("factor_scale", factor_scale)
    if rank is not None and not isinstance(truth, str):
        raise TypeError("true matrices have their own rank, so rank must be left out")
    rank = min(widths) if rank is None else require_count("rank", rank, minimum=0)
    if rank > min(widths):
        raise ValueError(f"rank can be at most {min(widths)} for the widths {widths}, not {rank}")
    narrow = [inputs, *[rank] * len(hidden), widths[-1]]
    identities = [torch.eye(*shape) for shape in pairwise(narrow)]
    identities[0][rank:] = 1
    named = {"identity": identities, "random": normal_weights(narrow, seed)}
    weights = [factor_scale * weight for weight in true_weights(truth, widths, named)]
    threshold = None
    if len(hidden) == 1:
        true_rank = int(torch.linalg.matrix_rank(weights[0] @ weights[1]))
        threshold = reduced_rank_threshold(inputs, hidden[0], widths[-1], true_rank)

    def draw_inputs(n: int) -> Tensor:
        return input_scale * torch.randn(n, inputs)

    return network_problem(
        widths,
        weights,
        lambda units: units,
        draw_inputs,
        name="deep_linear",
        noise=noise,
        threshold=threshold,
    )


def relu(hidden: int = 3, *, inputs: int = 13, truth: Truth = "random", seed: int = 0) -> Problem:
    """`y = relu(x @ b) @ a + N(0, 1)`, with standard normal x and priors.

    Args:
        hidden: The number of units.
        inputs: The number of inputs.
        truth: `"random"` for standard normal true weights, or the matrices `(b, a)`.
        seed: The seed of the true weights.
    """
    widths = _widths(inputs, [hidden], 1)
    weights = true_weights(truth, widths, {"random": normal_weights(widths, seed)})
    return network_problem(
        widths, weights, torch.relu, lambda n: torch.randn(n, inputs), name="relu"
    )


def _widths(inputs: int, hidden: Sequence[int], outputs: int) -> list[int]:
    return [
        require_count("inputs", inputs),
        *(require_count("hidden", width) for width in hidden),
        require_count("outputs", outputs),
    ]


PROBLEMS: dict[str, Callable[[], Problem]] = {
    "tanh": tanh,
    "tanh_zero": lambda: tanh(truth="zero"),
    "two_weight": two_weight,
    "two_weight_regular": lambda: two_weight(a=1.0, b=2.0),
    "reduced_rank": reduced_rank,
    "deep_linear": deep_linear,
    "relu": relu,
}
"""What the command accepts by name."""
