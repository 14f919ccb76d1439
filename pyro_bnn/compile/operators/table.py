"""How an operator is entered.

An entry takes ATen's arguments under ATen's names, for every overload, with arrays for tensors. It
serves the in-place form too. Its results are converted to the types that torch gave, so it need not
imitate torch's promotion, and it may leave out trailing results that only a backward pass reads.
A custom operator `library::name` is entered as `library.name`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


class Operator(NamedTuple):
    function: Callable[..., Any]
    takes_like: bool
    """The first argument is the shape and type of the result."""
    creates: bool
    """No tensor's values are read, as in `zeros_like`."""


class RandomOperator(NamedTuple):
    """Drawing is kept apart so that a check can put torch's draw in its place."""

    draw: Callable[..., Any]
    """From `(key, like, *arguments)` to what torch drew."""
    finish: Callable[..., Any]
    """From `(drawn, *arguments)` to the results, with their gradient."""
    noise_part: int
    """Which of torch's results is the draw."""


OPERATORS: dict[str, Operator] = {}
RANDOM: dict[str, RandomOperator] = {}


def operator(
    *names: str, takes_like: bool = False, creates: bool = False
) -> Callable[[Function], Function]:
    def enter(function: Function) -> Function:
        for name in names:
            OPERATORS[name] = Operator(function, takes_like or creates, creates)
        return function

    return enter


def operators(**functions: Callable[..., Any]) -> None:
    for name, function in functions.items():
        operator(name)(function)


def random_operator(
    *names: str,
    finish: Callable[..., Any] = lambda drawn, *args, **kwargs: drawn,
    noise_part: int = 0,
) -> Callable[[Function], Function]:
    def enter(draw: Function) -> Function:
        for name in names:
            RANDOM[name] = RandomOperator(draw, finish, noise_part)
        return draw

    return enter
