"""Describe a model by running it on its data."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints
from torch.overrides import TorchFunctionMode

from ..distributions.tools import is_real, typical_value, unwrap
from .bnn import BNN
from .data import Data
from .description import Description, Kind, Site
from .rows import find_rows
from .sites import Message, Sites, is_deterministic, is_factor, is_partly_masked, run
from .snapshot import without_handlers
from .validation import DataError, require_scorable

_LARGE_WEIGHT = 10_000


def describe(
    model: Callable[..., Any],
    data: Data,
    *,
    outputs: Mapping[str, int | None] | None = None,
    given: Collection[str] | None = None,
) -> Description:
    """Run the model, check its observations, and find its rows.

    Where the data hold no targets, `outputs` names the observed sites and their axes of rows. If
    those are not known either, they are the last site, and the sites with rows that are not among
    the latent sites `given`.
    """
    lengths = {name: len(tensor) for name, tensor in data.tensors.items() if tensor.dim()}
    count = max(lengths.values(), default=0)
    elements = sum(tensor.numel() for tensor in data.tensors.values())
    lifted = isinstance(without_handlers(model), BNN)
    few = 13 if lifted else 251  # Primes, which no layer is likely to have as its width.
    if count > few and (lifted or count > 2**16 or elements > 2**20):
        axes = {name: 0 for name, length in lengths.items() if length == count}
        try:
            part = data.take(axes, torch.randperm(count)[:few])
            description = _describe(model, part, outputs, given)
            if description.obstacle is None and description.rows.input_axes == axes:
                if not lifted or any(site.has_value for site in description.sites.values()):
                    _check_every_row(description, data)
                return replace(description, rows=replace(description.rows, count=count))
        except DataError:
            raise
        except Exception:  # Either the guess at the rows was wrong, or the full run says why not.
            pass
    return _describe(model, data, outputs, given)


def _describe(
    model: Callable[..., Any],
    data: Data,
    outputs: Mapping[str, int | None] | None,
    given: Collection[str] | None,
) -> Description:
    def choose(msg: Message) -> Tensor | None:
        if msg["name"] in (outputs or ()):
            return None
        own = msg["infer"].get("start") if given is not None else None
        if own is not None and own.numel() > _LARGE_WEIGHT and is_real(msg["fn"].support):
            # No fit starts from here, and finding the prior's middle would outlast a prediction.
            return torch.randn_like(own).mul_(max(own.shape) ** -0.5)
        return typical_value(msg["fn"])

    with torch.no_grad():
        with Sites(choose) as run_sites, Shapes() as shapes:
            data.call(model)
        messages = run_sites.messages
        for msg in messages.values():
            require_scorable(msg)
        kinds = {name: _kind(msg) for name, msg in messages.items()}
        known = {name: axis for name, axis in (outputs or {}).items() if name in messages}
        drawn = [name for name, kind in kinds.items() if kind == "latent"]
        guessing = outputs is None and given is not None and "observed" not in kinds.values()
        if guessing:
            known = {name: None for name in drawn[-1:] if name not in (given or ())}
        kinds |= {name: "observed" for name in known if kinds[name] == "latent"}
        scored = {name: None for name, kind in kinds.items() if kind in ("observed", "factor")}
        with_axes = {name: axis for name, axis in known.items() if axis is not None}
        rows = find_rows(model, data, messages, with_axes or scored)
    if guessing and given:
        kinds |= {n: "observed" for n in drawn if n in rows.site_axes and n not in given}
    sites = {name: _site(msg, kinds[name]) for name, msg in messages.items()}
    per_row = [math.prod(s) // rows.count for s in shapes.seen if _has_rows(s, rows.count)]
    return Description(model, data, sites, rows, max([1, *per_row]), tuple(run_sites.subsampled))


def _check_every_row(description: Description, data: Data) -> None:
    latents = description.typical
    for block in description.blocks(data):
        with torch.no_grad():
            messages = run(description.model, block, latents)
        for name, msg in messages.items():
            require_scorable(msg)
            if name in latents and msg["fn"].shape() != latents[name].shape:
                raise ValueError(f"the shape of the site {name!r} depends on the rows")


def _has_rows(shape: torch.Size, count: int) -> bool:
    return count in shape or (len(shape) > 0 and shape[0] % count == 0)


def _kind(msg: Message) -> Kind:
    if not msg["is_observed"]:
        return "latent"
    return "deterministic" if is_deterministic(msg) else "factor" if is_factor(msg) else "observed"


def _site(msg: Message, kind: Kind) -> Site:
    typical = msg["value"].detach()
    support = msg["fn"].support if kind in ("latent", "observed") else constraints.real
    start = msg["infer"].get("start", typical)
    if start is not typical and not (start.shape == typical.shape and support.check(start).all()):
        start = typical
    plates = tuple(frame for frame in msg["cond_indep_stack"] if frame.vectorized)
    return Site(
        name=msg["name"],
        kind=kind,
        typical=typical,
        start=start,
        has_value=msg["is_observed"],
        partly_masked=is_partly_masked(msg),
        family=type(unwrap(msg["fn"])[0]) if kind == "observed" else object,
        support=support,
        event_dim=msg["fn"].event_dim,
        plates=plates,
    )


class Shapes(TorchFunctionMode):
    """Notes the shape of each tensor that a run makes."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: set[torch.Size] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for part in result if isinstance(result, tuple) else (result,):
            if isinstance(part, Tensor):
                self.seen.add(part.shape)
        return result
