"""A model together with the process that really makes its data."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from torch import Tensor

from ..runtime import isolated, require_count, resolve_seed


@dataclass(frozen=True)
class Problem:
    """A model and a way to simulate data for it.

    Attributes:
        model: A Pyro model or a `BNN`.
        simulate: From a number of rows to `(x, y)`. It draws from torch's generator, which `data`
            seeds. The true parameters must not change from call to call.
        true_log_prob: From `(x, y)` to each row's log density under the truth. With it, `compare`
            gives normalised free energies and generalisation errors.
        rlct: The real log canonical threshold, where it is known.
        multiplicity: That of the threshold. The normalised free energy grows as
            `rlct * log(n) - (multiplicity - 1) * log(log(n))`.
        name: Its label in a sweep that is given no dict. By default that is the model's name.
    """

    model: Callable[..., Any]
    simulate: Callable[[int], tuple[Any, Any]]
    _: KW_ONLY
    true_log_prob: Callable[[Any, Any], Tensor] | None = None
    rlct: float | None = None
    multiplicity: int | None = None
    name: str | None = None

    def __post_init__(self) -> None:
        for name in ("model", "simulate"):
            if not callable(getattr(self, name)):
                raise TypeError(f"a Problem's {name} must be callable, not {getattr(self, name)!r}")

    def data(self, n: int, *, seed: int | None = None) -> tuple[Any, Any]:
        """`n` simulated rows."""
        n = require_count("n", n)
        with isolated(resolve_seed(seed)):
            pair = self.simulate(n)
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(f"simulate must return (x, y), not a {type(pair).__name__}")
        return pair[0], pair[1]
