"""Let ArviZ draw on given axes, so that it opens no pyplot figure and needs no backend."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import xarray as xr
from arviz_plots import PlotCollection
from matplotlib.axes import Axes


def draw_with(
    plot: Callable[..., Any],
    axes: Sequence[Axes],
    draws: Sequence[np.ndarray],
    colours: Sequence[Any] | None = None,
    **options: Any,
) -> None:
    """An ArviZ `plot` of each array of `draws`, shaped (chain, draw). `colours` are the chains'."""
    names = [f"v{index}" for index in range(len(axes))]
    chains, count = draws[0].shape
    data = xr.Dataset(
        {name: (("chain", "draw"), each) for name, each in zip(names, draws, strict=True)},
        coords={"chain": np.arange(chains), "draw": np.arange(count)},
    )
    canvas = xr.DataTree.from_dict(
        {
            "/": xr.Dataset({"figure": np.array(axes[0].figure, dtype=object)}),
            "plot": xr.Dataset(
                {name: np.array(ax, dtype=object) for name, ax in zip(names, axes, strict=True)}
            ),
        }
    )
    mapped = {} if colours is None else {"aes": {"color": ["chain"]}, "color": list(colours)}
    plot(
        xr.DataTree.from_dict({"posterior": data}),
        plot_collection=PlotCollection(data, canvas, backend="matplotlib", **mapped),
        backend="matplotlib",
        sample_dims=["chain", "draw"],
        **options,
    )
