"""The loop of one SVI fit: its history, reviews and failure."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..compile import CompileError
from ..guides import Guide
from ..model.faults import explain_failure
from ..objectives.elbo import run_guide
from ..posterior.base import Posterior
from ..posterior.diagnostics import Diagnostics
from ..posterior.variational import GuidePosterior
from ..runtime import Pacer, progress_bar
from .eager_engine import EagerEngine
from .schedule import Schedule, shortest_search
from .training import Engine, Training

Values = dict[str, Tensor]
_VALIDATION_DRAWS = 100


@dataclass(frozen=True)
class Progress:
    """What a callback of `svi` receives."""

    step: int
    loss: float
    """The mean since the last call."""
    validation: float | None
    """The mean log predictive density of the validation rows."""
    posterior: Posterior


class FitError(FloatingPointError):
    """The loss was not finite at `step`. `posterior` holds the last good parameters."""

    def __init__(self, message: str, step: int, posterior: Posterior) -> None:
        super().__init__(message)
        self.step, self.posterior = step, posterior


class Fit:
    """`run` drives one alone. Any other driver calls `start`, then `accept` while steps are due."""

    def __init__(
        self,
        training: Training,
        schedule: Schedule,
        lr: float,
        validation: tuple[Any, Any] | None,
        started: float,
        wanted_engine: str,
        reason: str | None,
    ) -> None:
        self.training, self.schedule, self.lr = training, schedule, lr
        self.validation, self.started = validation, started
        self.wanted_engine = wanted_engine
        self.reason = reason
        """Why it is not compiled."""
        self.engine: Engine | None = None
        self.terms = [np.empty((0, 3))]
        self.step = 0
        self.review = schedule.next_review(0)
        self.scores: dict[int, float] = {}
        self.current = training.parameters.values
        self.good = self.best = 0, self.current

    @property
    def due(self) -> int:
        """The steps until the next review; none once the fit is over."""
        return self.review - self.step

    def start(self, *, alone: bool = True) -> None:
        """Choose the engine: compiled, unless there is a `reason` or one turns up."""
        self._validate()  # Bad validation data should fail before the fit, not after it.
        if not self.due:
            return
        try:
            if self.reason is not None:
                raise CompileError(self.reason)
            from .compiled_engine import CompiledEngine  # This imports JAX.

            only_if_faster = self.wanted_engine == "auto"
            self.engine = CompiledEngine(self.training, only_if_faster=only_if_faster, alone=alone)
        except CompileError as error:
            self._go_eager(error)

    def run(self, callback: Callable[[Progress], Any] | None, progress: bool | None) -> Posterior:
        self.start()
        pacer = Pacer()
        with progress_bar("svi", self.schedule.steps, progress) as bar:
            while self.due:
                last, review = self.step, self.review
                while self.step < review:
                    with pacer:
                        self.advance(pacer.size)
                    bar.total = self.schedule.steps
                    bar.set_postfix(loss=f"{self.terms[-1][-100:, 0].mean():.6g}", refresh=False)
                    bar.update(self.step - bar.n)
                if callback is not None:
                    loss, score = float(self.terms[0][last:, 0].mean()), self.scores.get(self.step)
                    if callback(Progress(self.step, loss, score, self._posterior(self.current))):
                        self.schedule.converged = None
                        break
        return self.result()

    def rates(self, most: int) -> np.ndarray:
        """The learning rate and the likelihood's weight, for each of up to `most` next steps."""
        span = self.step, min(most, self.due)
        schedule = self.schedule
        return np.stack([self.lr * schedule.factors(*span), schedule.likelihood_weights(*span)], 1)

    def advance(self, most: int) -> None:
        assert self.engine is not None
        try:
            self.accept(self.engine.advance(self.step, self.rates(most)))
        except CompileError as error:
            self._go_eager(error)
        except torch.linalg.LinAlgError:  # Where XLA would give NaN.
            self.accept(np.full((1, 3), np.nan))

    def accept(self, terms: np.ndarray) -> None:
        """Take note of steps that the engine has made, and hold the review if it is due."""
        assert self.engine is not None
        finite = np.isfinite(terms[:, 0])
        if finite[0]:
            self.good = self.step, self.current
        self.current = self.engine.values()
        taken = len(terms) if finite.all() else int(finite.argmin())
        self.terms.append(terms[:taken])
        self.step += taken
        if taken < len(terms) or not all(v.sum().isfinite() for v in self.current.values()):
            self.review = self.step
            raise self._failure()
        if not self.due:
            self.terms = [np.concatenate(self.terms)]
            overfitting = self._validate() is not None and self.best[0] < self.step // 2
            losses, shortest = self.terms[0][:, 0], self._shortest_search()
            self.schedule.review(losses, shortest=shortest, overfitting=overfitting)
            self.review = self.schedule.next_review(self.step)

    def result(self) -> Posterior:
        return self._posterior(self.best[1] if self.validation else self.current)

    def _shortest_search(self) -> int:
        training = self.training
        dataset = training.batches.dataset
        if self.reason is not None or dataset.loader is not None or self.validation:
            return shortest_search(None)
        rows = dataset.description.rows.count / training.batches.scale
        size = sum(value.numel() for value in self.current.values())
        # Updating a parameter costs about as much as using a weight on 50 rows.
        work = int(rows * training.particles * dataset.description.size + 50 * size)
        patience = training.guide.patience if isinstance(training.guide, Guide) else 0
        return max(shortest_search(work), patience)

    def _go_eager(self, error: CompileError) -> None:
        if self.wanted_engine == "compiled":
            raise error
        self.engine, self.reason = EagerEngine(self.training, self.current), str(error)

    def _failure(self) -> FitError:
        step, values = self.good
        dataset, guide = self.training.batches.dataset, self.training.guide
        parameters = self.training.parameters.with_values(values)

        def explain(seed: int) -> str | None:
            with parameters.running(seed), torch.no_grad():
                drawn = run_guide(guide, dataset.data)
            return explain_failure(dataset, parameters, {n: m["value"] for n, m in drawn.items()})

        # A draw that leaves a site's support may be rare, so a model that is cheap gets several.
        cheap = dataset.description.size * dataset.description.rows.count < 1e6
        cause = (
            next(filter(None, map(explain, range(100 if cheap else 1))), None)
            or "; ".join(dataset.data.faults())
            or "the parameters diverged, a gradient overflowed or a draw left its site's support; "
            "standardise the data, or try a lower lr"
        )
        problem = f"the loss was not finite at step {self.step}: {cause}"
        return FitError(
            f"{problem}. This error's posterior holds the parameters of step {step}",
            self.step,
            self._posterior(values, problem),
        )

    def _validate(self) -> float | None:
        if self.validation is None:
            return None
        # One seed throughout, so that scores differ by the parameters and not by the draws.
        rows = self._posterior(self.current).log_prob(
            *self.validation, draws=_VALIDATION_DRAWS, seed=self.training.seed
        )
        score = float(rows.mean())
        if np.isnan(score):
            raise ValueError(f"the validation row {int(rows.isnan().int().argmax())} scores NaN")
        if score >= max(self.scores.values(), default=-np.inf):
            self.best = self.step, self.current
        self.scores[self.step] = score
        return score

    def _posterior(self, values: Values, problem: str | None = None) -> Posterior:
        training, converged = self.training, self.schedule.converged
        terms = np.concatenate(self.terms)
        history = {"step": np.arange(1, self.step + 1)}
        history |= dict(zip(("loss", "fit", "kl"), terms.T, strict=True))
        if training.optimizer is None:
            history["lr"] = self.lr * self.schedule.factors(0, self.step)
        if self.validation is not None:
            history["validation"] = np.array(
                [self.scores.get(s + 1, np.nan) for s in range(self.step)]
            )
        if problem is None and converged is False:
            problem = (
                f"the loss was still falling after {self.schedule.search_end:,} steps; standardise "
                "the data, raise lr, or continue with init="
            )
        diagnostics = Diagnostics(
            method="svi",
            seconds=time.perf_counter() - self.started,
            engine=self.engine.name if self.engine else None,
            engine_reason=self.reason,
            steps=self.step,
            converged=False if problem else converged,
            problems=(problem,) if problem else (),
        )
        dataset, parameters = training.batches.dataset, training.parameters.with_values(values)
        return GuidePosterior(
            dataset.model, training.guide, parameters, dataset, diagnostics, history
        )
