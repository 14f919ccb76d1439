"""Which input features a prediction rests on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..model.data import Data
from ..model.sites import is_deterministic
from ..runtime import derive_seed, progress_bar
from .evaluation import Evaluation, Run, count_draws
from .fisher import whitened
from .input_noise import float_inputs, input_named
from .vectorise import Tensors

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# With more outputs in a row, this many random directions stand in for them.
_DIRECTIONS = 16


@dataclass(frozen=True)
class Sensitivity:
    """Tensors shaped like the input, with the rows first.

    Noise of variance `v` on the features lowers the expected log likelihood of a row's prediction
    by `Σ v · information / 2`, to second order. `variance` has the largest sum of logs that keeps
    this within the tolerance, so features that it leaves a small variance are those that matter.
    """

    x: Tensor
    """The input that was examined."""
    information: Tensor
    """The Fisher information in each feature, averaged over the posterior."""
    tolerance: float
    """In nats a row."""
    features: tuple[str, ...] | None = None
    """The column names, if `x` was a data frame."""

    @property
    def variance(self) -> Tensor:
        """The noise that each feature can bear; infinite for one that is not used."""
        used = (self.information > 0).reshape(len(self.x), -1).sum(1).clamp_min(1)
        return 2 * self.tolerance / (self._by_row(used) * self.information)

    @property
    def importance(self) -> Tensor:
        """Each feature's share of its row's information, each in its own units."""
        total = self._by_row(self.information.reshape(len(self.x), -1).sum(1))
        return torch.where(total > 0, self.information / total, 0)

    def plot(
        self, *, rows: Sequence[int] | None = None, features: Sequence[str] | None = None
    ) -> "Figure":
        """Bars for tabular features; for images, the first `rows` above their maps."""
        from .sensitivity_plot import plot

        return plot(self.x, self.importance, rows, features or self.features)

    def _by_row(self, values: Tensor) -> Tensor:
        return values.reshape(-1, *[1] * (self.x.dim() - 1))


def sensitivity(evaluation: Evaluation, site: str, key: Any, tolerance: float) -> Sensitivity:
    dataset, rows = evaluation.dataset, evaluation.description.rows
    names = list(float_inputs(dataset.data)) if key is None else [input_named(dataset.data, key)]
    if len(names) != 1:
        raise ValueError(
            f"choose one of the floating-point inputs {names} with input="
            if names
            else "sensitivity needs a floating-point input, such as embeddings in place of tokens"
        )
    (name,) = names
    axis = rows.input_axes.get(name, 0 if rows.count == 1 else None)
    if axis is None or site not in rows.site_axes:
        reason = rows.entangled or f"{name} or {site!r} has no rows"
        raise ValueError(f"sensitivity needs rows that stand alone, but {reason}")
    with torch.inference_mode(False):
        parts = evaluation.parts or [evaluation]
        total = sum(_summed(part, name, axis, site) for part in parts) / evaluation.count
    x = torch.cat([block.tensors[name].movedim(axis, 0) for block in dataset.blocks()])
    columns = dataset.data.columns
    features = (
        tuple(map(str, columns[0])) if len(columns) == len(dataset.data.tensors) == 1 else None
    )
    return Sensitivity(x, torch.as_tensor(total), tolerance, features)


def _summed(evaluation: Evaluation, name: str, axis: int, site: str) -> Tensor:
    """Over the draws, with the rows first."""
    rows, totals = evaluation.description.rows, []
    with progress_bar("sensitivity", evaluation.count * rows.count, evaluation.progress) as bar:
        for block in evaluation.dataset.blocks(8 * evaluation.description.row_cost):
            run, total, done = evaluation.run_on(block), torch.zeros_like(block.tensors[name]), 0
            for chunk in evaluation.chunks():
                values = evaluation.conformed(chunk)
                for index in range(count_draws(chunk)):
                    draw = {key: value[index] for key, value in values.items()}
                    with evaluation.parameters.running(derive_seed(evaluation.seed, 1, done)):
                        total += _information(run, block, draw, name, site, rows.site_axes[site])
                    bar.update(total.shape[axis])
                    done += 1
            totals.append(total.movedim(axis, 0))
    return torch.cat(totals)


def _information(run: Run, data: Data, draw: Tensors, name: str, site: str, axis: int) -> Tensor:
    """The diagonal of the Fisher information in the input `name`, under one draw of the weights.

    `axis` holds the site's rows. They are independent, so one backward pass serves them all.
    """
    tensors = data.tensors
    x = tensors[name] = tensors[name].detach().clone().requires_grad_()
    with torch.enable_grad():
        msg = run(data.with_tensors(list(tensors.values())), draw)[site]
        parts = [msg["value"]] if is_deterministic(msg) else whitened(msg)
        parts = [p.movedim(axis, 0).reshape(p.shape[axis], -1) for p in parts if p.requires_grad]
        outputs: Any = torch.cat(parts, 1) if parts else None
    total = torch.zeros_like(x)
    if outputs is None:
        return total
    size = outputs.shape[1]
    directions = (
        torch.eye(size) if size <= _DIRECTIONS else torch.randn(_DIRECTIONS, size).sign() / 4
    )
    for direction in directions.to(outputs):
        (gradient,) = torch.autograd.grad(
            outputs, x, direction.expand_as(outputs), retain_graph=True, materialize_grads=True
        )
        total += gradient.square()
    return total
