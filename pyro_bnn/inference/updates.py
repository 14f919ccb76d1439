"""Torch's, Pyro's and optax's optimisers behind one interface, for the eager engine."""

import copy
from typing import Any, Protocol

import torch
from pyro.optim import PyroOptim
from torch import Tensor

from ..compile import CompileError
from ..model.parameters import Parameters
from .training import BETAS, Training, is_optax


class Update(Protocol):
    def step(self, rate: float) -> None:
        """Step the parameters along their `.grad`. Only our own Adam reads the `rate`."""

    def state(self) -> Any:
        """What `restore` takes."""

    def restore(self, state: Any) -> None: ...


def make_update(training: Training, leaves: dict[str, Tensor]) -> Update:
    optimizer, tensors = training.optimizer, list(leaves.values())
    if optimizer is None:
        return _Scheduled(torch.optim.Adam(tensors, betas=BETAS, fused=True))
    if is_optax(optimizer):
        return _Optax(optimizer, tensors)
    if isinstance(optimizer, PyroOptim):
        constraints = {name: training.parameters.constraints[name] for name in leaves}
        return _Pyro(copy.deepcopy(optimizer), Parameters(leaves, constraints))
    made = optimizer(tensors)
    if not isinstance(made, torch.optim.Optimizer):
        raise TypeError(
            "optimizer must be an optax transformation such as optax.adam(0.01), a Pyro optimiser, "
            f"or a function from parameters to a torch optimiser, but it gave {type(made).__name__}"
        )
    return _Torch(made)


class _Torch:
    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer = optimizer

    def step(self, rate: float) -> None:
        self.optimizer.step()

    def state(self) -> Any:
        return self.optimizer.state_dict()

    def restore(self, state: Any) -> None:
        self.optimizer.load_state_dict(state)


class _Scheduled(_Torch):
    def step(self, rate: float) -> None:
        self.optimizer.param_groups[0]["lr"] = rate
        self.optimizer.step()


class _Pyro:
    """Pyro looks up each parameter's name in the store, for its settings and its state."""

    def __init__(self, optimizer: PyroOptim, named: Parameters) -> None:
        self.optimizer, self.named = optimizer, named
        self.restored: dict[str, Any] = {}

    def step(self, rate: float) -> None:
        with self.named.active():
            self.optimizer(list(self.named.tensors.values()))

    def state(self) -> Any:
        with self.named.active():  # Pyro takes up a restored state only at its next step.
            return self.optimizer.get_state() or self.restored

    def restore(self, state: Any) -> None:
        self.restored = state
        self.optimizer.set_state(state)


class _Optax:
    """On the parameters' device, or on the CPU if JAX has no backend for that."""

    def __init__(self, optimizer: Any, tensors: list[Tensor]) -> None:
        import jax

        from ..compile import backend

        self.backend, self.tensors, self.device = backend, tensors, tensors[0].device
        try:
            device = backend.jax_device(self.device)
        except CompileError:
            self.device = torch.device("cpu")
            device = backend.jax_device(self.device)
        self.update = jax.jit(lambda *arguments: optimizer.update(*arguments))
        with backend.on_device(self.device):
            self.moments = jax.device_put(optimizer.init(self._arrays(tensors)), device)

    def step(self, rate: float) -> None:
        with self.backend.on_device(self.device), torch.no_grad():
            gradients = self._arrays([t.grad for t in self.tensors if t.grad is not None])
            steps, self.moments = self.update(gradients, self.moments, self._arrays(self.tensors))
            for tensor, step in zip(self.tensors, steps, strict=True):
                tensor += torch.from_dlpack(step).to(tensor)

    def state(self) -> Any:
        return self.backend.tree_to_torch(self.moments)

    def restore(self, state: Any) -> None:
        self.moments = self.backend.tree_from_torch(state, self.moments, self.device)

    def _arrays(self, tensors: list[Tensor]) -> list[Any]:
        return [self.backend.to_jax(tensor.to(self.device)) for tensor in tensors]
