"""Posteriors from means and covariances that were fitted elsewhere."""

import difflib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..distributions.tools import is_real, same_but_for_ones
from ..model.bnn import BNN
from ..model.dataset import Dataset, load_dataset, split_pair
from ..model.parameters import Parameters
from ..model.snapshot import snapshot, without_handlers
from .base import Posterior
from .diagnostics import Diagnostics
from .gaussian.weights import GaussianWeights, diagonal_blocks
from .normal import GaussianPosterior, holding
from .single_pass.blocks import Block, Full, Kronecker, Shapes


def from_moments(
    model: Callable[..., Any],
    mean: Mapping[str, Any] | nn.Module,
    variance: Mapping[str, Any] | None = None,
    *,
    covariance: Any = None,
    linearise: bool = False,
    data: Any = None,
) -> Posterior:
    """A Gaussian that was fitted elsewhere. A site without a variance is held at its mean.

    Args:
        model: A Pyro model or a `BNN`.
        mean: By site, or a module whose parameters are the sites. A `BNN`'s weights that are left
            out keep the network's values.
        variance: By site, the variance of each element.
        covariance: A dict whose keys are a site or a tuple of sites, such as a layer's weight and
            bias; or one matrix over all of `mean`, in its order. Each value is one of

            - a matrix over the sites, flattened one after another;
            - Kronecker factors `(outputs, inputs)`: covariances between the weight's slices and
              within them, the bias being one more input;
            - their eigenvectors, as columns, with a variance for each pair of them:
              `(outputs, inputs, variances)`. A damped Kronecker precision needs this form.
        linearise: True for a Laplace approximation, which describes the network linearised at the
            mean. Predictions then default to that, and not to sampling.
        data: `(x, y)`, for the free energy and `to_arviz`.
    """
    if isinstance(mean, nn.Module):
        mean = {name: value for name, value in mean.named_parameters() if value.requires_grad}
    for label, given in (("mean", mean), ("variance", variance or {})):
        if not isinstance(given, Mapping):
            raise TypeError(f"{label} must be a dict by site, not {type(given).__name__}")
    if covariance is not None and not isinstance(covariance, Mapping):
        covariance = {tuple(mean): covariance}
    groups = {(k,) if isinstance(k, str) else tuple(k): v for k, v in (covariance or {}).items()}
    uncertain = [*(variance or {}), *(name for group in groups for name in group)]
    if not uncertain:
        raise ValueError("no site has a variance: pass variance= or covariance=")
    (model,) = snapshot(model)
    values = _means(model, mean, uncertain)
    held = {name: value for name, value in values.items() if name not in uncertain}
    model, dataset, parameters = holding(model, held), None, Parameters().with_store()
    if data is not None:
        x, y = split_pair("data", data)
        dataset, parameters = load_dataset(model, x, y, Parameters(), 0, trained=True)
        dataset.description.require_sites(uncertain)
        draws = dataset.description.conform({name: values[name][None] for name in uncertain})
        values |= {name: value[0] for name, value in draws.items()}
        require_real(dataset, uncertain)
    variances = {name: _variance(name, v, values[name]) for name, v in (variance or {}).items()}
    blocks = list(diagonal_blocks(variances))
    for group, given in groups.items():
        blocks.append(_block({name: values[name].shape for name in group}, given, values[group[0]]))
    loc = {name: values[name] for name in values if name in uncertain}
    return MomentsPosterior(
        model,
        GaussianWeights(loc, tuple(blocks), linearise=linearise),
        held,
        parameters,
        dataset,
        Diagnostics(method="moments"),
        default_method="linearised" if linearise else "sampling",
    )


class MomentsPosterior(GaussianPosterior):
    def _check_rows(self, dataset: Dataset) -> None:
        """Without data, this is the first that is seen of the model's sites."""
        dataset.description.require_sites(self._weights.loc)
        require_real(dataset, list(self._weights.loc))


def require_real(dataset: Dataset, names: list[str]) -> None:
    for name in names:
        if not is_real(dataset.description.sites[name].support):
            raise ValueError(
                f"the site {name!r} is constrained, so it cannot be Gaussian; give it a mean alone"
            )


def _means(model: Any, mean: Mapping[str, Any], uncertain: list[str]) -> dict[str, Tensor]:
    inner = without_handlers(model)
    own = dict(inner._weights) if isinstance(inner, BNN) else {}
    values = dict(own)
    for name, given in mean.items():
        value = torch.as_tensor(given).detach()
        if own:
            value = value.to(inner.device, inner.dtype)
        elif not isinstance(given, Tensor) and value.is_floating_point():
            value = value.to(torch.get_default_dtype())
        if name in own and not same_but_for_ones(value.shape, own[name].shape):
            raise ValueError(
                f"the mean of {name!r} has shape {tuple(value.shape)}, but the network's tensor "
                f"has shape {tuple(own[name].shape)}"
            )
        if own and name not in own and not name.endswith("_scale"):
            nearest = difflib.get_close_matches(name, list(own), cutoff=0)
            if name in uncertain or difflib.get_close_matches(name, nearest):
                raise ValueError(f"the network has no trainable {name!r}; nearest are {nearest}")
        if not value.isfinite().all():
            raise ValueError(f"the mean of {name!r} is not finite")
        values[name] = value.reshape(own.get(name, value).shape).clone()
    for name in uncertain:
        if name not in values:
            nearest = difflib.get_close_matches(name, list(values), cutoff=0)
            raise ValueError(f"{name!r} has a variance but no mean; nearest are {nearest}")
        if uncertain.count(name) > 1:
            raise ValueError(f"{name!r} has more than one variance")
    return values


def _variance(name: str, given: Any, mean: Tensor) -> Tensor:
    value = _like(given, mean)
    if value.dim() and not same_but_for_ones(value.shape, mean.shape):
        raise ValueError(
            f"the variance of {name!r} has shape {tuple(value.shape)}, but its mean has shape "
            f"{tuple(mean.shape)}"
        )
    if not (value.isfinite() & (value >= 0)).all():
        raise ValueError(f"the variance of {name!r} must be finite and not negative")
    return (value.reshape(mean.shape) if value.dim() else value.expand(mean.shape)).contiguous()


def _block(shapes: Shapes, given: Any, like: Tensor) -> Block:
    label, size = ", ".join(shapes), sum(shape.numel() for shape in shapes.values())
    if not isinstance(given, tuple):
        if (shape := tuple(torch.as_tensor(given).shape)) != (size, size):
            raise ValueError(f"the covariance of {label} has shape {shape}, not {(size, size)}")
        values, vectors = _spectrum(label, given)
        return Full(shapes, (vectors * values.sqrt()).to(like))
    if len(given) == 2:
        (first, rows), (second, columns) = (_spectrum(label, factor) for factor in given)
        given = rows, columns, first[:, None] * second
    parts = [_like(part, like) for part in given]
    found = [tuple(part.shape) for part in parts]
    weight, *bias = shapes.values()
    inputs, outputs = weight[1:].numel(), weight[:1].numel()
    # `x @ w` has its outputs last, and a vector `w` has one output.
    for transposed, (down, across) in enumerate([(outputs, inputs), (inputs, outputs)]):
        across += len(bias)
        expected = [(down, down), (across, across), (down, across)]
        if found == expected and [shape.numel() for shape in bias] in ([], [down]):
            if not all(part.isfinite().all() for part in parts) or (parts[2] < 0).any():
                raise ValueError(f"the variances of {label} must be finite and not negative")
            return Kronecker(shapes, parts[0], parts[1], parts[2], bool(transposed))
    raise ValueError(
        f"the Kronecker factors of {label} have the shapes {found[:2]}, which do not fit a weight "
        f"and at most one bias of the shapes {[tuple(shape) for shape in shapes.values()]}"
    )


def _spectrum(label: str, given: Any) -> tuple[Tensor, Tensor]:
    matrix = torch.as_tensor(given).detach().double()
    if matrix.dim() != 2 or len(matrix) != len(matrix.T) or not matrix.isfinite().all():
        raise ValueError(f"a covariance of {label} is not a finite square matrix")
    values, vectors = torch.linalg.eigh((matrix + matrix.T) / 2)
    slack = 1e-4 * values.abs().max()
    if values[0] < -slack or (matrix - matrix.T).abs().max() > slack:
        raise ValueError(f"a covariance of {label} is not symmetric and positive semi-definite")
    return values.relu(), vectors


def _like(given: Any, like: Tensor) -> Tensor:
    return torch.as_tensor(given, dtype=like.dtype, device=like.device).detach().clone()
