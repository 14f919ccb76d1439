"""A posterior as ArviZ's `DataTree`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import xarray as xr
from arviz_base import generate_dims_coords, make_attrs
from torch import Tensor

from ..model.description import Description
from ..model.sites import Message, by_row, element_log_prob, run
from ..runtime import derive_seed
from .evaluation import concatenate, read_misfit
from .prior import PriorPosterior
from .vectorise import Tensors

if TYPE_CHECKING:
    from .base import Posterior


def to_arviz(posterior: "Posterior", count: int, seed: int) -> xr.DataTree:
    """Without data, the tree has the draws alone."""
    is_prior = isinstance(posterior, PriorPosterior)
    stage = "prior" if is_prior else "posterior"
    drawn = {stage: posterior.sample(count, seed=seed)}
    fixed: dict[str, Tensors] = {}
    dims: dict[str, dict[str, list[str]]] = {}
    misfit = None
    if posterior._dataset is not None:
        description = posterior.dataset.description
        scored = not is_prior and not posterior._summed_out
        drawn[f"{stage}_predictive"], log_likelihood, misfit = _at_rows(
            posterior, count, seed, scored
        )
        fixed["constant_data"], dims["constant_data"] = _inputs(posterior)
        site_dims = {name: _dims(description, name) for name in description.sites}
        dims |= dict.fromkeys([*drawn, "prior", "prior_predictive", "observed_data"], site_dims)
        if scored:
            drawn["log_likelihood"] = log_likelihood
            dims["log_likelihood"] = {
                name: site_dims[name][: value.dim() - 1]
                for name, value in drawn["log_likelihood"].items()
            } | {name: [site_dims[name][axis]] for name, axis in description.scored_axes.items()}
        if not is_prior:
            fixed["observed_data"] = _observed(posterior)
    drawn["sample_stats"] = posterior._sample_stats(count, seed, misfit)
    drawn = {g: {n: posterior.by_chain(v) for n, v in found.items()} for g, found in drawn.items()}
    # An ensemble's members may differ in their priors.
    if posterior._dataset is not None and posterior.diagnostics.method not in ("prior", "ensemble"):
        drawn |= _prior_groups(posterior, min(count, 500), derive_seed(seed, 3))
    attrs = _attributes(posterior)
    groups = {
        group: _dataset(
            found, dims.get(group, {}), [] if group in fixed else ["chain", "draw"], attrs
        )
        for group, found in (drawn | fixed).items()
        if found
    }
    return xr.DataTree.from_dict({"/": xr.Dataset(attrs=attrs), **groups})


def _dataset(
    found: Tensors, dims: dict[str, list[str]], leading: list[str], attrs: Mapping[str, Any]
) -> xr.Dataset:
    """As ArviZ's `dict_to_dataset`, which takes long to align each variable with all others."""
    variables: dict[str, Any] = {}
    coords: dict[str, Any] = {}
    for name, value in found.items():
        named = [*leading, *dims.get(name, [])]
        axes, own = generate_dims_coords(value.shape, _safe(name), named, check_conventions=False)
        variables[_safe(name)] = axes, _numpy(value)
        coords |= own
    return xr.Dataset(variables, coords, make_attrs(attrs))


def _prior_groups(posterior: "Posterior", count: int, seed: int) -> dict[str, Tensors]:
    prior = PriorPosterior(posterior._parameters, posterior.dataset)
    try:
        groups = {
            "prior": prior.sample(count, seed=seed),
            "prior_predictive": _at_rows(prior, count, seed, False)[0],
        }
    except NotImplementedError:  # An improper prior cannot be drawn from.
        return {}
    return {g: {name: value[None] for name, value in found.items()} for g, found in groups.items()}


def _at_rows(
    posterior: "Posterior", count: int, seed: int, scored: bool
) -> tuple[Tensors, Tensors, Tensor | None]:
    """Replicates of the observed sites and, if `scored`, their log likelihood and the misfit."""
    description = posterior.dataset.description
    observed, axes = description.of_kind("observed"), description.scored_axes
    names = [n for n in description.sites if scored and (n in observed or n in axes)]
    summed = bool(scored and axes and posterior._runner is None)

    def read(sites: dict[str, Message]) -> Tensors:
        found = {f"new {name}": _replicate(sites[name]) for name in observed}
        for name in names:
            elements = element_log_prob(sites[name])
            found[f"log {name}"] = by_row(elements, axes[name]) if name in axes else elements
        return found | read_misfit(description, sites) if summed else found

    if not (observed or names):
        return {}, {}, None
    joined = {f"new {n}": axes[n] for n in observed if n in axes}
    joined |= {f"log {n}": 0 for n in names if n in axes}
    found = posterior.evaluation(draws=count, seed=seed).collect(read, joined | {"misfit": 0})
    misfit = found["misfit"].double().sum(1) if summed else None
    return {n: found[f"new {n}"] for n in observed}, {n: found[f"log {n}"] for n in names}, misfit


def _replicate(msg: Message) -> Tensor:
    fn, value = msg["fn"], msg["value"]
    if value.numel() <= fn.shape().numel():
        return fn.sample().reshape(value.shape if value.numel() > 1 else fn.shape())
    return fn.expand(value.shape[: value.dim() - fn.event_dim]).sample()


def _observed(posterior: "Posterior") -> Tensors:
    description = posterior.dataset.description
    blocks = []
    for block in posterior.dataset.blocks(whole=description.obstacle is not None):
        with posterior._parameters.running(0), torch.no_grad():
            sites = run(description.model, block, description.typical)
        blocks.append({name: sites[name]["value"] for name in description.of_kind("observed")})
    return concatenate(blocks, description.rows.site_axes)


def _inputs(posterior: "Posterior") -> tuple[Tensors, dict[str, list[str]]]:
    """The inputs, unless they are a loader's, which need not fit in memory."""
    dataset = posterior.dataset
    if dataset.loader is not None:
        return {}, {}
    tensors = dataset.data.without_targets().tensors
    axes = dataset.description.rows.input_axes
    row = _row_dim(dataset.description)
    return tensors, {
        name: [row if axes.get(name) == i else f"{_safe(name)}_dim_{i}" for i in range(value.dim())]
        for name, value in tensors.items()
    }


def _plate_names(description: Description, name: str) -> dict[int, str]:
    site = description.sites[name]
    batch = site.typical.dim() - site.event_dim
    return {
        batch + frame.dim: _safe(frame.name)
        for frame in site.plates
        if batch + frame.dim >= 0 and site.typical.shape[batch + frame.dim] == frame.size
    }


def _row_dim(description: Description) -> str:
    plates = (_plate_names(description, n).get(axis) for n, axis in description.scored_axes.items())
    return next(filter(None, plates), "row")


def _dims(description: Description, name: str) -> list[str]:
    """Axes take the name of their plate, and the rows one name throughout."""
    names = _plate_names(description, name)
    if name in description.rows.site_axes:
        names[description.rows.site_axes[name]] = _row_dim(description)
    axes = range(description.sites[name].typical.dim())
    return [names.get(axis, f"{_safe(name)}_dim_{axis}") for axis in axes]


def _attributes(posterior: "Posterior") -> Mapping[str, Any]:
    diagnostics = posterior.diagnostics
    return {
        "inference_library": "pyro_bnn",
        "inference_method": diagnostics.method,
        "approximate": int(
            diagnostics.method in ("svi", "guide", "laplace", "moments", "ensemble")
        ),
        "convergence": diagnostics.verdict,
    }


def _safe(name: str) -> str:
    return name.replace("/", "_")  # A slash would start a subgroup.


def _numpy(tensor: Tensor) -> np.ndarray:
    wide = tensor.float() if tensor.dtype is torch.bfloat16 else tensor
    return wide.numpy(force=True).copy()
