"""The predictive distribution where the network's outputs are Gaussian."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ...model.description import BLOCK_ELEMENTS, Description
from ...model.sites import Message
from ...model.validation import require_scorable
from ..evaluation import Runs
from ..input_noise import InputNoise
from ..new_rows import NewRows, Rows
from ..outputs import entropy
from ..prediction import Prediction, log_predictive, quantile_levels
from ..vectorise import Tensors
from .outputs import Integrated, OutputDraws, Outputs
from .predictor import Method, Passes, Predictor


class GaussianPrediction(Prediction):
    """The mean, the variances, class probabilities and a Gaussian density have closed forms.

    The rest, such as the split of a class's uncertainty, comes from draws of the outputs alone.
    """

    def __init__(
        self,
        outputs: list[Outputs],
        description: Description,
        site: str,
        method: str,
        passes: Callable[..., Passes],
        draws: int | None,
        seed: int,
    ) -> None:
        """`passes()` gives the same rows again, and `passes(y)` gives them with targets."""
        self.site, self.method = site, method
        self._outputs, self._description, self._passes = outputs, description, passes
        self._wanted, self._seed = draws, seed
        self._site = description.sites[site]
        self._axis = description.rows.site_axes.get(site)

    @classmethod
    def of(
        cls, first: Passes, passes: Callable[..., Passes], draws: int | None, seed: int
    ) -> "GaussianPrediction":
        return cls(
            first.outputs(), first.description, first.site, first.method.name, passes, draws, seed
        )

    def __repr__(self) -> str:
        return f"Prediction(site={self.site!r}, shape={tuple(self.mean.shape)}, {self.method})"

    @cached_property
    def draws(self) -> int:  # type: ignore[override]
        """How many draws of the outputs stand in where there is no closed form."""
        return self._wanted or default_draws(self._outputs[0], self._description, self.site)

    @property
    def mean(self) -> Tensor:
        head = self._outputs[0].head
        return super().mean if head.is_classes and head.logits is None else self._joined("mean")

    @property
    def probs(self) -> Tensor:
        return super().probs if self._outputs[0].head.logits is None else self._joined("mean")

    def function_interval(self, prob: float = 0.9) -> tuple[Tensor, Tensor]:
        if self._outputs[0].head.loc is None:
            return super().function_interval(prob)
        level = torch.tensor(quantile_levels(prob)[1], dtype=torch.float64)
        margin = self.epistemic.sqrt() * float(torch.special.ndtri(level))
        return self.mean - margin, self.mean + margin

    def log_prob(self, y: Any, *, per_element: bool = False) -> Tensor:
        runs = replace(self._scored(y), integrated="elements" if per_element else "rows")
        return log_predictive(runs, [self.site], per_element=per_element)

    def covariances(self) -> tuple[Tensor, Tensor]:
        aleatoric, epistemic = super().covariances()
        if self._outputs[0].head.logits is None:
            return aleatoric, epistemic
        shape = epistemic.shape[:-1]
        probs, gain = self.probs.reshape(shape), self._gain.sqrt().reshape(shape)
        epistemic = epistemic * gain[..., :, None] * gain[..., None, :]
        if self.is_binary:
            return self.aleatoric.reshape(shape).diag_embed(), epistemic
        return probs.diag_embed() - probs[..., :, None] * probs[..., None, :] - epistemic, epistemic

    @cached_property
    def _evaluation(self) -> Runs:  # type: ignore[override]
        return self._runs(self._own, None)

    @property
    def _observations(self) -> Runs:
        return self._runs(self._own, "elements")

    @cached_property
    def _own(self) -> Callable[[int], list[Outputs]]:
        kept: list[Passes] = []

        def outputs(row_cost: int) -> list[Outputs]:
            if row_cost * self._description.rows.count <= BLOCK_ELEMENTS:
                return self._outputs
            kept[:] = kept or [self._passes()]
            return kept[0].outputs(row_cost)

        return outputs

    @cached_property
    def _drawn_moments(self) -> Tensors:
        return self._moments_over_draws()

    @cached_property
    def _gain(self) -> Tensor:
        """What takes a class's variance under the draws to that under the probit rule."""
        probs, drawn = self.probs, self._drawn_moments
        total = drawn["epistemic"] + drawn["variance"]
        return torch.where(total > 1e-30, probs * (1 - probs) / total, 0)

    @cached_property
    def _moments(self) -> Tensors:  # type: ignore[override]
        head = self._outputs[0].head
        if not head.is_classes:
            return {name: self._joined(name) for name in self._outputs[0].summary}
        drawn = self._drawn_moments
        if head.logits is None:
            return drawn
        # The draws give the shares, and the probit rule the totals.
        probs, total, own = self.probs, self.entropy, entropy(drawn["mean"], self.is_binary)
        epistemic = drawn["epistemic"] * self._gain
        return {
            "mean": probs,
            "epistemic": epistemic,
            "variance": (probs * (1 - probs) - epistemic).relu(),
            "entropy": total * torch.where(own > 0, drawn["entropy"] / own, 1),
        }

    def _scored(self, y: Any) -> OutputDraws:
        self._require_observed()
        return scoring(self._passes(y), self.draws, self._seed)

    def _runs(self, outputs: Callable[[int], list[Outputs]], integrated: Integrated) -> OutputDraws:
        return OutputDraws(
            outputs,
            lambda: self._passes().rows,
            self._description,
            self.site,
            self.draws,
            self._seed,
            integrated,
        )

    def _joined(self, name: str) -> Tensor:
        if len(self._outputs) == 1 or self._axis is None:
            return self._outputs[0].summary[name].clone()
        return torch.cat([each.summary[name] for each in self._outputs], self._axis)


def predict(
    predictor: Predictor,
    rows: NewRows[Rows],
    method: Method,
    x_variance: Any,
    draws: int | None,
    seed: int,
    progress: bool | None,
) -> GaussianPrediction:
    def passes(*y: Any) -> Passes:
        noise = InputNoise.of(x_variance, rows.loaded.dataset)
        loaded = rows.with_targets(*y) if y else rows.loaded
        return Passes(predictor, loaded, rows.site, method, noise, progress)

    x, key = rows.x, None
    if type(x) is Tensor and x_variance is None:
        key = x.shape, x.dtype, x.device, method, rows.wanted
        if (known := predictor.shortcuts.get(key)) is not None:
            outputs = [known.program(x.contiguous())]
            return GaussianPrediction(
                outputs, known.description, known.site, method.name, passes, draws, seed
            )
    first = passes()
    prediction = GaussianPrediction.of(first, passes, draws, seed)
    if key is not None and (shortcut := first.shortcut(x)) is not None:
        predictor.shortcuts[key] = shortcut
    return prediction


def default_draws(outputs: Outputs, description: Description, site: str) -> int:
    """1,000, or down to 64 where a row has very many outputs."""
    axis = description.rows.site_axes.get(site)
    rows = 1 if axis is None else outputs.head.shape[axis]
    elements = sum(node.shape.numel() for node in outputs.head.roots) // rows
    return min(1000, max(64, BLOCK_ELEMENTS // max(elements, 1)))


def scoring(passes: Passes, draws: int | None, seed: int) -> OutputDraws:
    """What scores the targets of `passes`, which are checked."""
    description, site = passes.description, passes.site
    description.require_values([site])
    for outputs in passes.outputs():
        msg: Message = outputs.message({})
        require_scorable(msg)
    draws = draws or default_draws(outputs, description, site)
    return OutputDraws(
        passes.outputs, lambda: passes.rows, description, site, draws, seed, "elements"
    )
