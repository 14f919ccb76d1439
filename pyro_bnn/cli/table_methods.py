"""What is done otherwise for a table's network: where guides start, and point weights."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from pyro.infer.autoguide import AutoDelta, init_to_value

from ..guides import Collapsed, Dropout
from ..inference.laplace import laplace
from ..posterior.base import Posterior
from .jobs import TableJob
from .methods import Plan
from .network import POINT_METHODS

START_STEPS = 500
POINT_STEPS = 3000
SHORT_POINT_STEPS = 200
DROPOUT = {"output.weight": 0.01}
MAX_VALIDATION_ROWS = 2000


class TablePlan(Plan):
    job: TableJob

    @property
    def recommended(self) -> str:
        if self.job.network.units.classes:
            return "laplace"
        return "collapsed" if self.collapses else "per-unit"

    def _rivals(self) -> list[str]:
        return ["laplace"]

    def _start(self, method: str) -> Posterior | None:
        """On its own, a guide may leave the mean's errors to the varying noise."""
        return self._sketch if self.collapses and method not in ("collapsed", "low-rank") else None

    @cached_property
    def _sketch(self) -> Posterior:
        model = self.job.model
        return self._svi(model, Collapsed(model), self.job.train, steps=START_STEPS)

    def _fit(self, method: str, checkpoint: Path | None) -> Posterior:
        if method not in POINT_METHODS:
            return super()._fit(method, checkpoint)
        model = self.job.network.model_for(method)
        net: Any = model.copy_network()
        start = {name: weight.detach() for name, weight in net.named_parameters()}
        if not self.job.network.units.classes:  # Noise that explains all, for a fit to improve on.
            start["noise_scale"] = net.y_units[1]
        if method == "dropout":
            return self._stopped_early(model, Dropout(model, p=DROPOUT, init_loc=start), checkpoint)
        guide = AutoDelta(model, init_loc_fn=init_to_value(values=start))
        trained = self._stopped_early(model, guide, checkpoint).sample(1, seed=0)
        return laplace(model, *self.job.train, at={n: trained[n][0] for n in model.weight_names})

    def _stopped_early(self, model: Any, guide: Any, checkpoint: Path | None) -> Posterior:
        """Point weights may fit a table's noise, so a seventh of its rows say when to stop."""
        order = np.random.default_rng(self.settings.seed).permutation(self.description.rows.count)
        parts = np.split(order, [min(len(order) // 7 + 1, MAX_VALIDATION_ROWS)])
        held, rest = (tuple(column[part] for column in self.job.train) for part in parts)
        steps = self.settings.steps or POINT_STEPS
        fits = [self._svi(model, guide, rest, steps=steps, validation=held, checkpoint=checkpoint)]
        # A noisy table is overfitted before a long fit's first review, so a short one competes.
        if steps > SHORT_POINT_STEPS:
            fits.append(self._svi(model, guide, rest, steps=SHORT_POINT_STEPS, validation=held))
        return max(fits, key=lambda fit: float(fit.log_prob(*held, draws=100, seed=0).mean()))
