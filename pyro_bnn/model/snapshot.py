"""Private copies of the modules that a user passes in."""

import copy
import inspect
import weakref
from collections.abc import Iterable
from functools import partial
from typing import Any

from pyro.infer.autoguide import AutoGuide
from pyro.poutine import Trace
from pyro.poutine.guide import GuideMessenger
from pyro.poutine.messenger import Messenger
from torch import Tensor, nn


def without_handlers(program: Any) -> Any:
    """The function or module inside any decorators and Pyro handlers."""
    program = inspect.unwrap(program)
    if (
        isinstance(program, partial)
        and len(program.args) == 2
        and isinstance(program.args[0], Messenger)
    ):
        return without_handlers(program.args[1])
    return program


def snapshot(*programs: Any, sharing: Iterable[Tensor] = ()) -> tuple[Any, ...]:
    """Copy each module, or method of one, keeping shared parts shared. Functions are not copied.

    Copying an autoguide makes Pyro cut both the copy and the original from their model, a copied
    messenger guide cannot be copied again, and torch refuses to copy a computed tensor, such as
    that of `weight_norm`. This mends all three. The tensors in `sharing` are not copied.
    """
    owners = [getattr(inner, "__self__", inner) for inner in map(without_handlers, programs)]
    modules = [m for owner in owners if isinstance(owner, nn.Module) for m in owner.modules()]
    memo: dict[int, Any] = {id(tensor): tensor for tensor in sharing}
    for module in modules:
        for name, value in vars(module).items():
            if isinstance(value, Tensor) and not value.is_leaf:
                memo[id(value)] = value.detach().clone()
            elif name == "prototype_trace":
                memo[id(value)] = value
    links = [(m, m._model, m.master) for m in modules if isinstance(m, AutoGuide)]
    try:
        copies = tuple(
            copy.deepcopy(program, memo) if isinstance(owner, nn.Module) else program
            for program, owner in zip(programs, owners, strict=True)
        )
    finally:
        for guide, model, master in links:
            guide._model, guide.master = model, master
    for guide, (model,), master in links:
        twin = memo[id(guide)]
        twin._model = (memo.get(id(model), model),)
        twin.master = master and weakref.ref(memo.get(id(master()), master()))
    for module in modules:
        if isinstance(module, GuideMessenger):
            memo[id(module)].trace = Trace()
    return copies
