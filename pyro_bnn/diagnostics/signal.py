"""How the size of a network's signal changes from layer to layer."""

from typing import Any

import pandas as pd
import torch

from ..guides.layers import Layers
from ..model.sites import run
from ..posterior.base import Posterior
from ..posterior.ensemble import Ensemble
from ..runtime import derive_seed, resolve_seed


def signal_propagation(
    posterior: Posterior, x: Any, *, draws: int = 20, seed: int | None = None
) -> pd.DataFrame:
    """The variance of each linear or convolutional layer's output, over rows, units and draws.

    `measured` is from the network at the first block of `x`. `predicted` is from the weights alone,
    for a chain of wide ReLU layers: each one multiplies half of the last one's variance by its
    units' mean summed square weight, and adds its mean square bias.
    """
    if not isinstance(posterior, Posterior) or isinstance(posterior, Ensemble):
        raise TypeError(f"this takes the posterior of one network, not {posterior!r}")
    seed, model = resolve_seed(seed), posterior._model
    evaluation = posterior._on_new_rows(
        model, x, None, draws=draws, seed=seed, hidden=posterior._hidden
    )
    description, block = evaluation.dataset.description, next(evaluation.dataset.blocks())
    records: list[tuple[str, float, float]] = []
    for chunk in map(description.conform, evaluation.chunks()):
        for drawn in zip(*chunk.values(), strict=True):
            values = dict(zip(chunk, drawn, strict=True))
            with evaluation.parameters.running(derive_seed(seed, len(records))), torch.no_grad():
                with Layers(values) as found:
                    run(model, block, values)
                records += _by_layer(found)
    if not records:
        raise ValueError("no latent weight of the model is a linear or convolutional layer")
    table = pd.DataFrame(records, columns=["layer", "predicted", "measured"])
    return table.groupby("layer", sort=False).mean()


def _by_layer(found: Layers) -> list[tuple[str, float, float]]:
    rows: list[tuple[str, float, float]] = []
    for name, layer in found.layers.items():
        of_input, measured = map(float, found.signals[name])
        gain = float(layer.by_unit(found.values[name].square()).mean())
        bias = 0.0 if layer.bias is None else float(found.values[layer.bias].square().mean())
        rows.append((name, gain * (rows[-1][1] / 2 if rows else of_input) + bias, measured))
    return rows
