"""Compile an objective, and check it while the program that uses it builds."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from ..compile import CompileError
from ..compile.function import Compiled, compile_function
from ..model.parameters import Parameters

# Where rounding puts an activation on either side of a kink, two right gradients differ. That does
# not recur at other inputs, while a wrong translation does.
_ATTEMPTS = 3


def compile_checked(
    function: Callable[..., Sequence[Tensor]],
    inputs: Sequence[Tensor],
    other_inputs: Callable[[], Sequence[Tensor]],
    parameters: Parameters,
    meanwhile: Callable[[Compiled], None],
    vet: Callable[[Compiled], None] = lambda program: None,
) -> Compiled:
    """A program that agrees with torch, or `CompileError`.

    `vet` may refuse it before anything is compiled, and `meanwhile` runs during the check.
    """
    for attempt in range(_ATTEMPTS):
        with parameters.running(attempt):
            program = compile_function(function, inputs, other_inputs())
        vet(program)
        with ThreadPoolExecutor(1) as pool:
            check = pool.submit(program.check)
            meanwhile(program)
        error = check.exception()
        if error is None:
            return program
        if not isinstance(error, CompileError):
            break
    assert error is not None
    raise error


def nudged(value: Tensor) -> Tensor:
    """A different value nearby."""
    return value.detach() + 0.05 * (value.detach().abs() + 0.1) * torch.randn_like(value)
