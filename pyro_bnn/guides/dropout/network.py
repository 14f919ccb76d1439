"""Find the dropout that a `BNN`'s network applies in training, and reach it from eval mode."""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from ...model.bnn import BNN
from .calls import OwnDropout


class Setting(NamedTuple):
    """The network to run, and whether to apply the dropout calls that say it is not training."""

    network: nn.Module | None
    force: bool


Run = Callable[[nn.Module, OwnDropout], object]
"""Runs the model on a few rows, with this network and under this mode."""


class _Observed(NamedTuple):
    calls: list[tuple[str, ...]]
    """For each dropout call, the modules that it lies in, outermost first."""
    declined: int
    modules: set[str]
    output: list[Tensor]


def find_setting(model: BNN, run: Run) -> Setting:
    """Most dropout shows in eval mode as a call with `training=False`, which is then forced.

    Some does not, as under `if self.training:`, and some calls are off in training too. Then the
    modules that apply dropout go into training mode, provided that this changes nothing else.
    """
    network = model.copy_network()
    resting = _observe(network, run, force=True)
    training = _observe(model.copy_network().train(), run, force=False, may_fail=True)

    def owner(path: tuple[str, ...]) -> str | None:
        """The innermost module that eval mode runs; None in a branch such as an auxiliary head."""
        skipped = [name for name in path if name not in resting.modules]
        if any([*network.get_submodule(name).parameters()] for name in skipped):
            return None
        return [name for name in path if name in resting.modules][-1]

    wanted = [path for path in training.calls if owner(path) is not None]
    hidden = Counter(map(owner, wanted)) - Counter(map(owner, resting.calls))
    if not hidden and not training.declined:
        return Setting(network, True)
    woken = {name for path in wanted for name in (owner(path), path[-1]) if name is not None}
    for name in woken:
        network.get_submodule(name).training = True
    awake = _observe(network, run, force=False, may_fail=True)
    if awake.calls != wanted or not _same(awake.output, resting.output):
        names = ", ".join(
            f"{name!r} ({type(network.get_submodule(name)).__name__})"
            if name
            else type(network).__name__
            for name in sorted(map(str, hidden or woken))
        )
        raise ValueError(
            f"the dropout of {names} needs training mode, which changes more than dropout there. "
            "Write it as F.dropout(x, p, self.training), or insert dropout with p="
        )
    return Setting(network, False)


def _observe(network: nn.Module, run: Run, *, force: bool, may_fail: bool = False) -> _Observed:
    names = {module: name for name, module in network.named_modules()}
    path: list[str] = []
    calls: list[tuple[str, ...]] = []
    modules: set[str] = set()
    output: list[Tensor] = []

    def enter(module: nn.Module, args: Any) -> None:
        path.append(names[module])
        modules.add(names[module])

    def leave(module: nn.Module, args: Any, result: Any) -> None:
        path.pop()
        if not path:
            output.extend(leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, Tensor))

    mode = OwnDropout(lambda request: calls.append(tuple(path or [""])), force=force)
    with ExitStack() as stack:
        for module in names:
            stack.enter_context(module.register_forward_pre_hook(enter))
            stack.enter_context(module.register_forward_hook(leave))
        if may_fail:  # In training mode the output need not suit the likelihood.
            stack.enter_context(suppress(Exception))
        run(network, mode)
    return _Observed(calls, mode.declined, modules, output)


def _same(found: list[Tensor], expected: list[Tensor]) -> bool:
    return [each.shape for each in found] == [each.shape for each in expected] and all(
        torch.allclose(a, b, rtol=1e-3, atol=1e-3 if a.element_size() >= 4 else 3e-2)
        for a, b in zip(found, expected, strict=True)
    )
