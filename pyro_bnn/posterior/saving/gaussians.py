"""Gaussian weights as a record, and back."""

from typing import Any

import torch

from ...model.description import Description
from ..gaussian.weights import GaussianWeights
from ..single_pass.blocks import Diagonal, Full, Kronecker

_STRUCTURES: dict[str, tuple[Any, tuple[str, ...]]] = {
    "diagonal": (Diagonal, ("variances",)),
    "full": (Full, ("factor",)),
    "kronecker": (Kronecker, ("rows", "columns", "variances", "transposed")),
}


def encode(weights: GaussianWeights) -> dict[str, Any]:
    names = {family: name for name, (family, _) in _STRUCTURES.items()}
    blocks = [
        {
            "structure": (name := names[type(block)]),
            "sites": {site: list(shape) for site, shape in block.shapes.items()},
            **{field: getattr(block, field) for field in _STRUCTURES[name][1]},
        }
        for block in weights.blocks
    ]
    return {
        "loc": weights.loc,
        "blocks": blocks,
        "constrained": list(weights.supports),
        "linearise": weights.linearise,
    }


def decode(record: dict[str, Any], description: Description | None) -> GaussianWeights:
    """Constrained sites take their supports from `description`."""
    blocks = []
    for block in record["blocks"]:
        family, fields = _STRUCTURES[block["structure"]]
        shapes = {site: torch.Size(shape) for site, shape in block["sites"].items()}
        blocks.append(family(shapes, **{field: block[field] for field in fields}))
    sites = {} if description is None else description.sites
    supports = {name: sites[name].support for name in record["constrained"]}
    return GaussianWeights(record["loc"], tuple(blocks), supports, record["linearise"])
