"""SVI steps in torch, for any program, optimiser and loss."""

from typing import Any

import numpy as np
import pyro
import torch
from torch import Tensor

from ..model.data import Data
from ..runtime import derive_seed, seeded
from .training import Training
from .updates import make_update


class EagerEngine:
    def __init__(self, training: Training, values: dict[str, Tensor], state: Any) -> None:
        self.training = training
        self.leaves = {name: value.clone().requires_grad_() for name, value in values.items()}
        self.parameters = training.parameters.with_values(
            {name: leaf.detach() for name, leaf in self.leaves.items()}
        )
        self.update = make_update(training, self.leaves)
        if state is not None:
            self.update.restore(state)

    def advance(self, start: int, rates: np.ndarray) -> np.ndarray:
        history, batches = [], self.training.batches.coming(len(rates))
        for step, ((rate, weight), batch) in enumerate(zip(rates, batches, strict=True), start):
            seed = derive_seed(self.training.seed, step)
            with self.parameters.running(seed), torch.enable_grad():
                terms = self._terms(batch, seed)
                loss = terms[0] if weight == 1 else weight * terms[1] + terms[2]
                gradients = torch.autograd.grad(
                    loss, self.parameters.learned, materialize_grads=True
                )
                for leaf, gradient in zip(self.leaves.values(), gradients, strict=True):
                    leaf.grad = gradient.to_dense().contiguous()
                self.update.step(float(rate))  # An optimiser may draw noise too.
            history.append(terms.detach())
        return torch.stack(history).double().cpu().numpy()

    def values(self) -> dict[str, Tensor]:
        return {name: leaf.detach().clone() for name, leaf in self.leaves.items()}

    def state(self) -> Any:
        return self.update.state()

    def _terms(self, batch: Data, seed: int) -> Tensor:
        training = self.training
        if training.loss is None:
            draws = [torch.stack(training.terms(batch)) for _ in range(training.particles)]
            return torch.stack(draws).mean(0)
        with seeded(seed), torch.no_grad():
            _, fit, kl = training.terms(batch)
        if isinstance(training.loss, pyro.infer.TraceEnum_ELBO):  # Our terms sum no site out.
            fit, kl = fit * torch.nan, kl * torch.nan
        return torch.stack([training.given_loss(batch).to(fit), fit, kl])
