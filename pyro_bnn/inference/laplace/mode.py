"""The mode of sites that have no trained value, and the curvature of those that are no weights."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import pyro
import torch
from torch import Tensor

from ...model.blockwise import block_terms
from ...model.dataset import Dataset
from ...model.faults import explain_failure
from ...model.parameters import Parameters
from ...objectives.log_joint import LogJoint
from ...posterior.normal import holding

_MAX_STEPS = 1000


def with_held(dataset: Dataset, values: Mapping[str, Tensor], hold: Any = holding) -> Dataset:
    """The same rows under the model that holds these sites constant."""
    description = dataset.description
    sites = {name: site for name, site in description.sites.items() if name not in values}
    model = hold(description.model, values)
    return replace(dataset, description=replace(description, model=model, sites=sites))


class Potential:
    """The negative log joint of the sites that are not `held`, in unconstrained space.

    Without `reads_rows`, none of them reaches the likelihood, so a few rows are as good as all.
    """

    def __init__(
        self, dataset: Dataset, parameters: Parameters, held: Mapping[str, Tensor], reads_rows: bool
    ) -> None:
        # As observed sites, so that their prior still counts towards any scale that it has.
        self.dataset, self.parameters = with_held(dataset, dict(held), pyro.condition), parameters
        self.joint = LogJoint(self.dataset.description)
        self._reads_rows = reads_rows

    def mode(self, start: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """By L-BFGS on all rows."""
        sample = self.dataset.description.sample
        with self.parameters.running(0):
            flat = self.joint.flatten(start, sample).detach().double().requires_grad_()
            optimizer = torch.optim.LBFGS(
                [flat], max_iter=_MAX_STEPS, history_size=20, line_search_fn="strong_wolfe"
            )
            best = [float("inf"), flat.detach().clone()]

            def closure() -> float:
                total, flat.grad = 0.0, torch.zeros_like(flat)
                for term in self._terms(flat):
                    flat.grad += torch.autograd.grad(term, flat)[0]
                    total += float(term.detach())
                if not (total < float("inf") and flat.grad.isfinite().all()):
                    flat.grad.zero_()
                    return 1e30  # The line search steps back from this, but not from a NaN.
                if total < best[0]:  # type: ignore[operator]
                    best[:] = total, flat.detach().clone()
                return total

            optimizer.step(closure)
            with torch.no_grad():
                values = self.joint.constrain(best[1], sample)  # type: ignore[arg-type]
        if best[0] == float("inf"):
            cause = explain_failure(self.dataset, self.parameters, values)
            raise ValueError(f"laplace found no mode: {cause or 'the gradient is not finite'}")
        return values

    def variances(self, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """One over the diagonal of the Hessian."""
        with self.parameters.running(0), torch.enable_grad():
            sample = self.dataset.description.sample
            flat = self.joint.flatten(values, sample).detach().requires_grad_()
            diagonal = torch.zeros_like(flat)
            for term in self._terms(flat):
                (gradient,) = torch.autograd.grad(term, flat, create_graph=True)
                for index, each in enumerate(gradient):
                    diagonal[index] += torch.autograd.grad(each, flat, retain_graph=True)[0][index]
        shapes = self.joint.shapes
        parts = dict(zip(shapes, diagonal.split([s.numel() for s in shapes.values()]), strict=True))
        for name, part in parts.items():
            if not (part > 0).all():
                raise ValueError(f"the log joint has no peak in the site {name!r} at these values")
        return {name: 1 / part.reshape(shapes[name]) for name, part in parts.items()}

    def _terms(self, flat: Tensor) -> Iterator[Tensor]:
        description = self.dataset.description
        blocks = self.dataset.blocks() if self._reads_rows else iter([description.sample])
        for index, block in enumerate(blocks):
            messages, log_det = self.joint.run(flat, block)
            terms = [term.double() for term in block_terms(description, messages, index)]
            yield -sum(terms, log_det if index == 0 else 0 * log_det) + 0 * flat.sum()
