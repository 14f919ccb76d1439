"""Tell whether two calls are the same run, by what their programs compute.

Code may be moved or commented, and a network may be built again with other starting weights,
without becoming another model. A changed prior, layer or frozen weight changes the numbers.
"""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import biject_to

from ..model.dataset import Dataset
from ..model.description import Site
from ..model.fingerprint import fingerprint, fingerprint_of
from ..model.parameters import Parameters
from ..model.sites import is_deterministic, run, total_log_prob
from ..posterior.base import Posterior


def identify(dataset: Dataset, parameters: Parameters, init: Any) -> dict[str, Any]:
    """The `data`, `model` and `init` of a run. `init` is as for `svi` or `nuts`."""
    if isinstance(init, Posterior):
        init = init.sample(1, seed=0)
    if isinstance(init, Mapping):
        init = {name: measured([value]) for name, value in init.items()}
    data = identify_rows(dataset)
    model = _sites(dataset) | (_densities(dataset, parameters) if "digests" in data else {})
    return {"data": data, "model": model, "init": init}


def identify_rows(dataset: Dataset) -> dict[str, Any]:
    """Their number, and their digests unless a loader augments them from a generator of its own."""
    found: dict[str, Any] = {"rows": dataset.description.rows.count}
    if dataset.loader is not None:
        first, second = (fingerprint_of(next(dataset.blocks()), dataset) for _ in range(2))
        if first != second:
            return found
    return found | {"digests": fingerprint(dataset)}


def measured(values: Iterable[Any]) -> dict[str, list[float]]:
    """Figures of some tensors, which `first_difference` compares up to rounding."""
    flat = [torch.as_tensor(value).detach().double().reshape(-1) for value in values]
    return {"about": [float(figure) for each in flat for figure in (each.norm(), each.sum())]}


def at_fixed_point(parameters: Parameters) -> Parameters:
    """Values that owe nothing to the start, and buffers that a run may change freely."""
    values = {name: _arbitrary(value) for name, value in parameters.values.items()}
    return parameters.with_values(values).with_spare_buffers()


def first_difference(saved: Mapping[str, Any], ours: Mapping[str, Any]) -> str | None:
    """A phrase that names the first entry in which two identities differ."""
    for name, value in json.loads(json.dumps(ours, default=np.generic.item)).items():
        old = saved.get(name)
        if not _same(old, value):
            if isinstance(old, dict | list) or isinstance(value, dict | list):
                return f"it differs in its {name}"
            return f"it has {name}={old!r}, not {value!r}"
    return None


def _same(a: Any, b: Any) -> bool:
    if not (isinstance(a, dict) and isinstance(b, dict) and a.keys() == b.keys()):
        return json.dumps(a) == json.dumps(b)
    if isinstance(a.get("about"), list):
        old, new = (np.reshape(each["about"], (-1, 2)) for each in (a, b))
        if old.shape != new.shape:
            return False
        # A figure that is small through cancellation carries the rounding of the large ones.
        sizes = np.nan_to_num(old[:, :1], posinf=0)
        slack = 1e-4 * sizes + 1e-7 * sizes.max(initial=0)
        return bool(np.isclose(new, old, rtol=1e-4, atol=slack, equal_nan=True).all())
    return all(_same(a[key], b[key]) for key in a)


def _sites(dataset: Dataset) -> dict[str, Any]:
    sites = dataset.description.of_kind("latent", "observed", "factor")
    return {
        "sites": {n: [s.kind, str(s.typical.dtype), *s.typical.shape] for n, s in sites.items()}
    }


def _densities(dataset: Dataset, parameters: Parameters) -> dict[str, Any]:
    """Each site's log probability at one point, and the likelihood's gradient there."""
    description = dataset.description
    values = {name: _inside(site) for name, site in description.latents.items()}
    free = [value.requires_grad_() for value in values.values() if value.is_floating_point()]
    with at_fixed_point(parameters).running(0), torch.enable_grad():
        messages = run(description.model, description.sample, values)
        terms = {n: total_log_prob(msg) for n, msg in messages.items() if not is_deterministic(msg)}
        fit = torch.stack([term for name, term in terms.items() if name not in values]).sum()
        differentiable = free and fit.requires_grad
        gradients = torch.autograd.grad(fit, free, materialize_grads=True) if differentiable else ()
    return {
        "log_probs": {name: measured([term]) for name, term in terms.items()},
        "gradients": measured(gradient.to_dense() for gradient in gradients),
    }


def _inside(site: Site) -> Tensor:
    if not site.is_continuous:
        return site.typical.clone()
    transform = biject_to(site.support)
    return transform(_arbitrary(transform.inv(site.typical))).detach()


def _arbitrary(like: Tensor) -> Tensor:
    """Small enough for a deep network to stay finite."""
    drawn = np.random.default_rng(0).standard_normal(like.shape)
    return torch.as_tensor(drawn * max([10, *like.shape]) ** -0.5).to(like)
