"""Local reparameterisation: draw a linear layer's outputs in place of its weights.

It gives each row weights of its own. That keeps the expected log likelihood only if the weight is
used once, on one vector for each row, and nothing downstream mixes rows.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..distributions.tools import is_real, unwrap
from ..model.description import Description
from ..model.sites import Message, by_row, element_log_prob, is_deterministic, run
from .products import Uses, as_product


class LocalReparameterisation(TorchFunctionMode):
    """Replaces products with the draws of these normal sites."""

    def __init__(self, drawn: Sequence[Message]) -> None:
        super().__init__()
        self.normals = {id(msg["value"]): unwrap(msg["fn"])[0] for msg in drawn}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        layer = as_product(func, args)
        if layer is None or id(layer.weight) not in self.normals:
            return func(*args, **(kwargs or {}))
        normal = self.normals[id(layer.weight)]
        mean = func(layer.x, normal.loc, *args[2:], **(kwargs or {}))
        variance = func(layer.x.square(), normal.scale.square())
        # The floor keeps the root's gradient finite for a row of zeros.
        spread = (variance + torch.finfo(variance.dtype).tiny ** 0.5).sqrt()
        return mean + spread * torch.randn_like(mean)


def local_sites(description: Description, min_fan_in: int) -> tuple[str, ...]:
    """The weights, of at least `min_fan_in` inputs, that a run of the model shows to be valid."""
    latents = description.latents
    values = {name: site.typical.clone().requires_grad_() for name, site in latents.items()}
    watched = {
        name: value
        for name, value in values.items()
        if is_real(latents[name].support)
        and name not in description.rows.site_axes
        and max(value.shape, default=0) >= min_fan_in
    }
    if not watched or description.rows.entangled is not None:
        return ()
    with torch.enable_grad():
        with Uses(watched) as uses:
            messages = run(description.model, description.sample, values)
        count = description.count_rows(description.sample)
        outputs = {
            name: output
            for name, (layer, output) in uses.products.items()
            if uses.counts[name] == 1 and len(layer.x) == count and layer.x.shape[1] >= min_fan_in
        }
        if not outputs:
            return ()
        rows, rest = _log_probs(messages, description.rows.site_axes)
        # Row i of an output may reach the log probability of row i and no other. Any two rows
        # differ in some bit of their position, so these subsets part every pair.
        position = torch.arange(count, device=rows.device)
        subsets = [
            position >> bit & 1 == side
            for bit in range((count - 1).bit_length())
            for side in (0, 1)
        ]
        valid = dict.fromkeys(outputs, True)
        for subset in subsets:
            total = (rows * subset * torch.rand_like(rows)).sum() + rest
            gradients = torch.autograd.grad(
                total, list(outputs.values()), retain_graph=True, materialize_grads=True
            )
            for name, gradient in zip(outputs, gradients, strict=True):
                valid[name] &= not gradient[~subset].any()
    return tuple(name for name in outputs if valid[name])


def _log_probs(messages: dict[str, Message], axes: dict[str, int]) -> tuple[Tensor, Tensor | float]:
    scored = {n: element_log_prob(m) for n, m in messages.items() if not is_deterministic(m)}
    rows = torch.stack([by_row(scored[name], axes[name]) for name in scored if name in axes]).sum(0)
    return rows, sum(value.sum() for name, value in scored.items() if name not in axes)
