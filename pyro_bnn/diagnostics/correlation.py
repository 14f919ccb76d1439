"""The correlation of weights within and across layers, from a subsample of each layer."""

import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch

from ..guides.dropout.model import KEY
from ..posterior.base import Posterior
from ..runtime import derive_seed, progress_bar, require_count, resolve_seed
from .rows import to_numpy

MAX_WEIGHTS = 512
_PER_LAYER = 64
_MIN_DRAWS = 4
_USUAL_DRAWS = 300


@dataclass(frozen=True)
class Correlations:
    """What `correlations` returns. Weights are in the order of their layers."""

    matrix: np.ndarray
    """Between the chosen weights; NaN for one that does not vary."""
    weights: pd.DataFrame
    """For each of them: its `layer`, its `site`, and its `index` in the flattened site."""
    draws: int
    """How many distinct draws it rests on."""

    @property
    def noise(self) -> float:
        """The typical size of an entry between independent weights."""
        return (self.draws - 1) ** -0.5

    @property
    def within(self) -> np.ndarray:
        """The correlation of each pair of weights in one layer."""
        return self.matrix[np.triu(self._same_layer, 1)]

    @property
    def across(self) -> np.ndarray:
        """That of each pair in different layers."""
        return self.matrix[np.triu(~self._same_layer, 1)]

    @property
    def by_layer(self) -> pd.DataFrame:
        """The root mean square correlation for each pair of layers, less that of the noise."""
        squares = 1 - (1 - self.matrix**2) * (self.draws - 1) / (self.draws - 2)
        np.fill_diagonal(squares, np.nan)
        codes, layers = pd.factorize(self.weights["layer"])
        member = np.eye(len(layers))[codes]
        sums, counts = (member.T @ v @ member for v in (np.nan_to_num(squares), ~np.isnan(squares)))
        means = np.divide(sums, counts, out=np.full_like(sums, np.nan), where=counts > 0)
        return pd.DataFrame(np.sqrt(means.clip(0)), index=layers, columns=layers)

    @property
    def _same_layer(self) -> np.ndarray:
        codes = pd.factorize(self.weights["layer"])[0]
        return codes[:, None] == codes


def correlations(
    posterior: Posterior,
    *,
    sites: Iterable[str] | None = None,
    per_layer: int | None = None,
    draws: int | None = None,
    seed: int | None = None,
    progress: bool | None = None,
) -> Correlations:
    """The correlations between some weights of each layer. Full draws are not kept.

    A layer is the sites whose names agree up to the last dot, as `0.weight` and `0.bias` do. One
    seed picks the same weights in every posterior of a model.

    Args:
        sites: The latent sites to look at; by default all.
        per_layer: How many weights to pick at random from a layer; by default 64, or fewer so
            that there are about 512 in all.
        draws: By default as for `Posterior.predict`, but from a guide at least 300.
    """
    if not isinstance(posterior, Posterior):
        raise TypeError(f"posterior must be a Posterior, not a {type(posterior).__name__}")
    seed, count = resolve_seed(seed), posterior._count(draws)
    if draws is None and posterior.diagnostics.method in ("svi", "guide", "prior"):
        count = max(count, _USUAL_DRAWS)
    weights = _choose(_sizes(posterior, sites), per_layer, seed)
    groups = weights.groupby("site", sort=False)["index"]
    places = {str(site): torch.tensor(index.to_numpy()) for site, index in groups}
    parts = []
    with progress_bar("correlations", count, progress) as bar:
        for chunk in posterior._chunks(count, seed):
            parts.append(np.hstack([_pick(chunk[site], index) for site, index in places.items()]))
            bar.update(len(parts[-1]))
            del chunk  # Or it would be held while the next is made.
    values = np.concatenate(parts)
    if not np.isfinite(values).all():
        site = weights["site"][np.isfinite(values).all(0).argmin()]
        raise ValueError(f"the draws of the site {site!r} are not finite")
    varied, distinct = np.ptp(values, axis=0) > 0, len(np.unique(values, axis=0))
    if count > 1 and not varied.any():
        raise ValueError("the weights are the same in every draw, so they have no correlations")
    if distinct < _MIN_DRAWS:
        raise ValueError(f"correlations need {_MIN_DRAWS} distinct draws, but there are {distinct}")
    matrix = np.full((len(varied), len(varied)), np.nan)
    matrix[np.ix_(varied, varied)] = np.corrcoef(values[:, varied].T)
    return Correlations(matrix, weights, distinct)


def _pick(draws: torch.Tensor, index: torch.Tensor) -> np.ndarray:
    return to_numpy(draws.reshape(len(draws), -1)[:, index.to(draws.device)])


def _sizes(posterior: Posterior, sites: Iterable[str] | None) -> dict[str, int]:
    sizes = {name: shape.numel() for name, shape in posterior._shapes.items() if name != KEY}
    names = list(sizes if sites is None else [sites] if isinstance(sites, str) else sites)
    for name in names:
        if name not in sizes:
            raise ValueError(f"sites names {name!r}, but the posterior draws {list(sizes)}")
    if not names:
        raise ValueError("there is no latent site to correlate")
    return {name: sizes[name] for name in names}


def _choose(sizes: Mapping[str, int], per_layer: int | None, seed: int) -> pd.DataFrame:
    layers: dict[str, list[str]] = {}
    for name in sizes:
        layers.setdefault(name.rpartition(".")[0] or name, []).append(name)
    if per_layer is None:
        per_layer = max(4, min(_PER_LAYER, MAX_WEIGHTS // len(layers)))
    per_layer = require_count("per_layer", per_layer)
    chosen = []
    for layer in layers:
        names = sorted(layers[layer])
        starts = np.cumsum([0, *(sizes[name] for name in names)])
        generator = np.random.default_rng(derive_seed(seed, 5, zlib.crc32(layer.encode())))
        for place in np.sort(generator.choice(starts[-1], min(per_layer, starts[-1]), False)):
            site = np.searchsorted(starts, place, "right") - 1
            chosen.append((layer, names[site], int(place - starts[site])))
    return pd.DataFrame(chosen, columns=["layer", "site", "index"])
