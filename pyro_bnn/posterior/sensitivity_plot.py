"""The picture of a `Sensitivity`."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from torch import Tensor

_MAX_BARS = 25
_MAX_PICTURES = 6
_COLOUR = "#0072b2"


def plot(
    inputs: Tensor, importance: Tensor, rows: Sequence[int] | None, names: Sequence[str] | None
) -> Figure:
    x, shares = (each.double().numpy(force=True) for each in (inputs, importance))
    chosen = np.arange(len(x)) if rows is None else np.asarray(rows, int)
    if not chosen.size or abs(chosen + 0.5).max() > len(x):
        raise ValueError(f"rows must pick some of the {len(x)} rows, not {rows!r}")
    if sum(size > 1 for size in x.shape[1:]) < 2:
        return _bars(shares[chosen].reshape(len(chosen), -1), names)
    chosen = chosen if rows is not None else chosen[:_MAX_PICTURES]
    return _maps(x[chosen], shares[chosen], chosen)


def _bars(shares: np.ndarray, names: Sequence[str] | None) -> Figure:
    count = shares.shape[1]
    labels = [f"feature {index}" for index in range(count)] if names is None else list(names)
    if len(labels) != count:
        raise ValueError(f"features has {len(labels)} names for {count} features")
    order = np.argsort(-shares.mean(0))[:_MAX_BARS][::-1]
    figure = Figure(figsize=(6.5, 1.3 + 0.27 * len(order)), layout="constrained")
    ax, places = figure.subplots(), np.arange(len(order))
    ax.barh(places, shares.mean(0)[order], color=_COLOUR, alpha=0.75, label="mean over rows")
    if len(shares) > 1:
        low, high = np.quantile(shares[:, order], [0.1, 0.9], axis=0)
        ax.hlines(places, low, high, color="0.15", linewidth=1, label="10% to 90% of rows")
        ax.legend(frameon=False, loc="lower right")
    ax.set_yticks(places, [str(labels[index]).replace("$", r"\$") for index in order])
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    ax.set_xlabel("share of the prediction's sensitivity")
    if count > len(order):
        ax.set_title(f"the {len(order)} largest of {count:,} features", fontsize="medium")
    ax.spines[["top", "right"]].set_visible(False)
    return figure


def _maps(x: np.ndarray, shares: np.ndarray, rows: np.ndarray) -> Figure:
    figure = Figure(figsize=(1.7 * len(x) + 1.3, 3.8), layout="constrained")
    axes = figure.subplots(2, len(x), squeeze=False)
    for column, row in enumerate(rows):
        picture, share = _channels_last(x[column]), _channels_last(shares[column]).sum(-1)
        picture = picture if picture.shape[-1] == 3 else picture.mean(-1)
        picture = (picture - picture.min()) / (np.ptp(picture) or 1)
        aspect = "equal" if 0.5 <= share.shape[0] / share.shape[1] <= 2 else "auto"
        axes[0, column].imshow(picture, cmap="gray", aspect=aspect)
        axes[0, column].set_title(f"row {row}", fontsize="medium")
        # On the scale of a standard deviation, or one pixel would take the whole range.
        level = np.sqrt(share / (share.max() or 1))
        image = axes[1, column].imshow(level, cmap="magma", vmin=0, vmax=1, aspect=aspect)
    for ax in axes.flat:
        ax.set(xticks=[], yticks=[])
    axes[0, 0].set_ylabel("input")
    axes[1, 0].set_ylabel("sensitivity")
    figure.colorbar(image, ax=axes[1], label="of the row's largest", pad=0.02)
    return figure


def _channels_last(array: np.ndarray) -> np.ndarray:
    """As (height, width, channel)."""
    if array.ndim == 3 and array.shape[-1] <= 4 < array.shape[0]:
        return array
    return np.moveaxis(array.reshape(-1, *array.shape[-2:]), 0, -1)
