"""SVI steps in torch, for any program, optimiser and loss."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import pyro
import torch
from pyro.optim import PyroOptim
from torch import Tensor

from ..model.data import Data
from ..model.parameters import Parameters
from ..model.sites import ScaleSites
from ..runtime import derive_seed, seeded
from .training import BETAS, Training, is_optax

Update = Callable[[float], None]
"""Steps the parameters along their `.grad`, at a given rate."""


class EagerEngine:
    name = "eager"

    def __init__(self, training: Training, values: dict[str, Tensor]) -> None:
        self.training = training
        self.leaves = {name: value.clone().requires_grad_() for name, value in values.items()}
        self.parameters = training.parameters.with_values(
            {name: leaf.detach() for name, leaf in self.leaves.items()}
        )
        self.update = _make_update(training, self.leaves)

    def advance(self, start: int, rates: np.ndarray) -> np.ndarray:
        history = []
        for step, (rate, weight) in enumerate(rates, start):
            batch = self.training.batches.next()
            seed = derive_seed(self.training.seed, step)
            with self.parameters.running(seed), torch.enable_grad():
                terms = self._terms(batch, seed)
                loss = terms[0] if weight == 1 else weight * terms[1] + terms[2]
                gradients = torch.autograd.grad(
                    loss, self.parameters.learned, materialize_grads=True
                )
            for leaf, gradient in zip(self.leaves.values(), gradients, strict=True):
                leaf.grad = gradient.to_dense().contiguous()
            self.update(float(rate))
            history.append(terms.detach())
        return torch.stack(history).double().cpu().numpy()

    def values(self) -> dict[str, Tensor]:
        return {name: leaf.detach().clone() for name, leaf in self.leaves.items()}

    def _terms(self, batch: Data, seed: int) -> Tensor:
        training = self.training
        if training.loss is None:
            draws = [torch.stack(training.terms(batch)) for _ in range(training.particles)]
            return torch.stack(draws).mean(0)
        with seeded(seed), torch.no_grad():
            _, fit, kl = training.terms(batch)
        description = training.batches.dataset.description
        if isinstance(training.loss, pyro.infer.TraceEnum_ELBO):  # Our terms sum no site out.
            fit, kl = fit * torch.nan, kl * torch.nan
        model = ScaleSites(description.scored_axes, training.batches.scale)(description.model)
        function = getattr(training.loss, "differentiable_loss", training.loss)
        loss = batch.call(lambda *args, **kwargs: function(model, training.guide, *args, **kwargs))
        return torch.stack([loss.to(fit), fit, kl])


def _make_update(training: Training, leaves: dict[str, Tensor]) -> Update:
    optimizer, tensors = training.optimizer, list(leaves.values())
    if optimizer is None:
        adam = torch.optim.Adam(tensors, betas=BETAS, fused=True)

        def scheduled(rate: float) -> None:
            adam.param_groups[0]["lr"] = rate
            adam.step()

        return scheduled
    if is_optax(optimizer):
        return _optax_update(optimizer, tensors)
    if isinstance(optimizer, PyroOptim):
        own = copy.deepcopy(optimizer)
        named = Parameters(leaves, {name: training.parameters.constraints[name] for name in leaves})

        def by_pyro(rate: float) -> None:
            with named.active():  # Pyro looks up each parameter's name for its settings.
                own(tensors)

        return by_pyro
    made = optimizer(tensors)
    if not isinstance(made, torch.optim.Optimizer):
        raise TypeError(
            "optimizer must be an optax transformation such as optax.adam(0.01), a Pyro optimiser, "
            f"or a function from parameters to a torch optimiser, but it gave {type(made).__name__}"
        )
    return lambda rate: made.step()


def _optax_update(optimizer: Any, tensors: list[Tensor]) -> Update:
    from ..compile.backend import on_device, to_jax, to_torch

    cpu = torch.device("cpu")  # JAX may have no backend for the model's device.
    with on_device(cpu):
        state = optimizer.init([to_jax(tensor.cpu()) for tensor in tensors])

    def update(rate: float) -> None:
        nonlocal state
        with on_device(cpu), torch.no_grad():
            gradients = [to_jax(t.grad.cpu()) for t in tensors if t.grad is not None]
            steps, state = optimizer.update(gradients, state, [to_jax(t.cpu()) for t in tensors])
            for tensor, step in zip(tensors, steps, strict=True):
                tensor += to_torch(step).to(tensor)

    return update
