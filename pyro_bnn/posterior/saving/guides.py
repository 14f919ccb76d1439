"""A guide as the name of its family and its options, and a new guide from those."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from numbers import Integral, Real
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro.infer import autoguide
from pyro.infer.autoguide.gaussian import AutoGaussianDense
from torch import Tensor, nn

from ... import guides
from ...guides import Guide
from .examples import NotPlain

Recipe = dict[str, Any]

OURS: dict[str, Any] = {name: getattr(guides, name) for name in guides.__all__ if name != "Guide"}
"""A file names a family by its public name, and can name no other code."""


def _attributes(*names: str) -> Callable[[Any], dict[str, Any]]:
    return lambda guide: {name.lstrip("_"): getattr(guide, name) for name in names}


def _flow_options(guide: Any) -> dict[str, Any]:
    make = guide._init_transform_fn
    options = dict(make.keywords, num_transforms=make.args[0])
    return {"hidden_dim": options.pop("hidden_dims"), **options}


PYROS: dict[str, Callable[[Any], dict[str, Any]]] = {
    "AutoDelta": _attributes(),
    "AutoDiagonalNormal": _attributes(),
    "AutoGaussian": _attributes(),
    "AutoGuideList": lambda guide: {"parts": list(guide)},
    "AutoHierarchicalNormalMessenger": _attributes("amortized_plates", "_hierarchical_sites"),
    "AutoIAFNormal": _flow_options,
    "AutoLaplaceApproximation": _attributes(),
    "AutoLowRankMultivariateNormal": _attributes("rank"),
    "AutoMultivariateNormal": _attributes(),
    "AutoNormal": _attributes(),
    "AutoNormalMessenger": _attributes("amortized_plates"),
    "AutoRegressiveMessenger": _attributes("amortized_plates"),
    "AutoStructured": _attributes("conditionals", "dependencies"),
}
"""Pyro's families, and how to read the options that outlast the start of a fit."""


def recipe_of(guide: Any) -> Recipe | None:
    """None for a guide that only its user can make."""
    try:
        return _recipe(guide)
    except NotPlain:
        return None


def is_ours(guide: Any) -> bool:
    return type(guide) in OURS.values()


def make(recipe: Recipe, model: Callable[..., Any]) -> Any:
    family = recipe["family"]
    options = {name: _decode(value) for name, value in recipe["options"].items()}
    if family in OURS:
        return OURS[family](model, **options)
    if family not in PYROS:
        raise ValueError(f"this release has no guide {family!r}: upgrade pyro-bnn")
    seen = model
    if "sites" in recipe:
        seen = pyro.poutine.block(model, hide_fn=partial(_is_other_latent, set(recipe["sites"])))
    parts = options.pop("parts", ())
    guide = getattr(autoguide, family)(seen, **options)
    for part in parts:
        guide.append(part(model))
    return guide


def _is_other_latent(own: set[str], msg: Mapping[str, Any]) -> bool:
    return not (autoguide.guides.prototype_hide_fn(msg) or msg["name"] in own)


def _recipe(guide: Any) -> Recipe:
    family = "AutoGaussian" if type(guide) is AutoGaussianDense else type(guide).__name__
    recipe: Recipe = {"family": family}
    if is_ours(guide):
        options = _options(guide)
    elif family in PYROS and type(guide).__module__.startswith("pyro.") and _is_stock(guide):
        options = PYROS[family](guide)
        if (trace := getattr(guide, "prototype_trace", None)) is not None:
            recipe["sites"] = [name for name in trace.nodes if name not in ("_INPUT", "_RETURN")]
    else:
        raise NotPlain(family)
    return recipe | {"options": {name: _encode(value) for name, value in options.items()}}


def _is_stock(guide: Any) -> bool:
    changed = any(name.endswith(("_constraint", "weight_type")) for name in vars(guide))
    changed |= "loc" in guide._buffers  # From laplace_approximation().
    return not changed and getattr(guide, "create_plates", None) is None


def _options(guide: Guide) -> dict[str, Any]:
    """Defaults too, as settled, which a release may change. An inner guide stands for its maker."""
    options: dict[str, Any] = {}
    for family in type(guide).__mro__:
        if "__init__" in vars(family):
            own = inspect.signature(vars(family)["__init__"]).parameters.values()
            options = {p.name: p.default for p in own if p.default is not p.empty} | options
            if not any(p.kind is p.VAR_KEYWORD for p in own):
                break
    options |= guide.options
    for name, value in options.items():
        made = getattr(guide, name, value)
        is_inner = made is None or isinstance(made, nn.Module)
        is_settled = value is None and isinstance(made, bool | int | str)
        if is_settled or (is_inner and (value is None or callable(value))):
            options[name] = made
    return {name: value for name, value in options.items() if name not in guide.starting_options}


def _encode(value: Any) -> Any:
    if value is None or isinstance(value, bool | str | Tensor):
        return value
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    if isinstance(value, list | tuple):
        return list(map(_encode, value))
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {"dict": {key: _encode(item) for key, item in value.items()}}
    if isinstance(value, torch.distributions.Normal):
        return {"normal": [value.loc, value.scale]}
    return {"guide": _recipe(value)}


def _decode(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_decode, value))
    if not isinstance(value, dict):
        return value
    if "dict" in value:
        return {key: _decode(item) for key, item in value["dict"].items()}
    return dist.Normal(*value["normal"]) if "normal" in value else partial(make, value["guide"])
