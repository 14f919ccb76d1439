"""The tables of rules and rewrites, by the operator's name."""

from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

RULES: dict[str, Callable[..., Any]] = {}
"""`rule(context, node, *args, **kwargs)`, where uncertain arguments are `Moments`."""

REWRITES: dict[str, Callable[..., Any]] = {}
"""`rewrite(recorder, op, *args, **kwargs)` runs an operator on uncertain tensors in terms of
others, while the model is recorded. It may return `NotImplemented`."""


def rule(*names: str) -> Callable[[F], F]:
    return lambda function: _enter(RULES, names, function)


def rewrite(*names: str) -> Callable[[F], F]:
    return lambda function: _enter(REWRITES, names, function)


def _enter(table: dict[str, Callable[..., Any]], names: tuple[str, ...], function: F) -> F:
    assert not table.keys() & names, "an operator has two entries"
    table.update(dict.fromkeys(names, function))
    return function
