"""The loop of one SVI fit: its history, reviews, checkpoints and failure."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..compile import CompileError
from ..guides import Guide
from ..model.faults import explain_failure
from ..model.parameters import Parameters
from ..objectives.elbo import run_guide
from ..posterior.base import Posterior
from ..posterior.diagnostics import Diagnostics
from ..posterior.variational import GuidePosterior
from ..runtime import Pacer, progress_bar, uninterrupted
from .checkpoint import Checkpoint, Interrupted
from .eager_engine import EagerEngine
from .schedule import Schedule, shortest_search
from .training import Engine, Training

_VALIDATION_DRAWS = 100


@dataclass(frozen=True)
class Progress:
    """What a callback of `svi` receives."""

    step: int
    """The steps taken so far."""
    loss: float
    """The mean since the last call."""
    validation: float | None
    """The mean log predictive density of the validation rows."""
    posterior: Posterior
    """The fit as it stands."""


class FitError(FloatingPointError):
    """The loss was not finite at `step`. `posterior` holds the last good parameters."""

    def __init__(self, message: str, step: int, posterior: Posterior) -> None:
        super().__init__(message)
        self.step, self.posterior = step, posterior


Callback = Callable[[Progress], Any]


class _Snapshot(NamedTuple):
    step: int
    parameters: Parameters

    def state(self) -> Any:
        return self.step, self.parameters.values, [own for _, own in self.parameters.buffers]


class Fit:
    """`run` drives one alone. Any other driver calls `start`, and then until the fit is `over`,
    `accept` while steps are due and `hold_review` when none is."""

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
        self.step = self.reviewed = 0
        self.review = schedule.next_review(0)
        self.scores: dict[int, float] = {}
        self.current = self.good = self.best = self._snapshot(training.parameters.values)
        self._engine_state: Any = None
        self._signature: Tensor | None = None
        self._whole = True
        """False while the engine, the batches and the history may stand at different steps."""

    @property
    def due(self) -> int:
        """The steps until the next review."""
        return self.review - self.step

    @property
    def over(self) -> bool:
        return self.reviewed == self.review

    def start(self, *, alone: bool = True) -> None:
        """Choose the engine: compiled, unless there is a `reason` or one turns up."""
        if not self.step:
            self._validate()  # Bad validation data should fail before the fit, not after it.
        values, state, self._engine_state = self.current.parameters.values, self._engine_state, None
        if self.over:
            return
        if self.reason is not None and self.wanted_engine != "compiled":
            self.engine = EagerEngine(self.training, values, state)
            return
        try:
            if self.reason is not None:
                raise CompileError(self.reason)
            from .compiled_engine import CompiledEngine  # This imports JAX.

            options = {"only_if_faster": self.wanted_engine == "auto", "alone": alone}
            steps = self.schedule.steps if state is None else None  # A resumed fit has its engine.
            self.engine = CompiledEngine(self.training, values, state, steps=steps, **options)
        except CompileError as error:
            self._go_eager(error)

    def run(
        self, callback: Callback | None, progress: bool | None, checkpoint: Checkpoint | None = None
    ) -> Posterior:
        try:
            self.start()
            pacer = Pacer()
            with progress_bar("svi", self.schedule.steps, progress) as bar:
                while not self.over:
                    if self.due:
                        with uninterrupted(), pacer:
                            self.advance(pacer.size)
                    else:
                        self.hold_review(callback)
                    if checkpoint is not None and (checkpoint.due or self.over):
                        self._save(checkpoint)
                    if self.step and not bar.disable:
                        loss = self.terms[-1][-100:, 0].mean()
                        bar.total = self.schedule.steps
                        bar.set_postfix(loss=f"{loss:.6g}", refresh=False)
                        bar.update(self.step - bar.n)
            return self.result()
        except KeyboardInterrupt:
            raise self._interruption(checkpoint) from None

    def rates(self, most: int) -> np.ndarray:
        """The learning rate and the likelihood's weight, for each of up to `most` next steps."""
        span = self.step, min(most, self.due)
        schedule = self.schedule
        return np.stack([self.lr * schedule.factors(*span), schedule.likelihood_weights(*span)], 1)

    def advance(self, most: int) -> None:
        assert self.engine is not None
        self._whole = False
        try:
            self.accept(self.engine.advance(self.step, self.rates(most)))
        except CompileError as error:
            self._go_eager(error)
        except torch.linalg.LinAlgError:  # Where XLA would give NaN.
            self.accept(np.full((1, 3), np.nan))
        self._whole = True

    def accept(self, terms: np.ndarray) -> None:
        """Take note of steps that the engine has made."""
        assert self.engine is not None
        finite, values = np.isfinite(terms[:, 0]), self.engine.values()
        if finite[0]:
            self.good = self.current
        taken = len(terms) if finite.all() else int(finite.argmin())
        self.terms.append(terms[:taken])
        self.step += taken
        device = next(iter(values.values())).device  # A scalar site may lie on the CPU.
        sums = torch.stack([value.sum().to(device) for value in values.values()])
        if taken < len(terms) or not sums.isfinite().all():
            self.review = self.reviewed = self.step
            raise self._failure()
        self.current = self._snapshot(values)

    def hold_review(self, callback: Callback | None = None) -> None:
        """Validate, call back, and plan the next steps. If it is interrupted, it can be redone."""
        self.terms = [np.concatenate(self.terms)]
        losses, score, stop = self.terms[0][:, 0], self._validate(), False
        watched = callback is not None and self._engine_name() == "compiled"
        if watched and self._signature is None:
            self._signature = self.training.signature(self.training.parameters)
        if callback is not None:
            loss = float(losses[self.reviewed :].mean())
            stop = callback(Progress(self.step, loss, score, self._posterior(self.current)))
        with uninterrupted():
            if stop:
                self.schedule.converged = None
            else:
                overfitting = score is not None and self.best.step < self.step // 2
                shortest = self._shortest_search()
                self.schedule.review(losses, shortest=shortest, overfitting=overfitting)
                self.review = self.schedule.next_review(self.step)
            self.reviewed = self.step
            if watched and not self.over and self._has_changed():
                self._go_eager(CompileError("the callback changed the model or the guide"))

    def result(self, problem: str | None = None) -> Posterior:
        return self._posterior(self.best if self.validation else self.current, problem)

    def restore(self, state: dict[str, Any]) -> None:
        """Go on from a checkpoint of the same fit. Call it before `start`."""

        def load(step: int, values: dict[str, Tensor], buffers: list[Tensor]) -> _Snapshot:
            for (_, own), saved in zip(start.buffers, buffers, strict=True):
                own.copy_(saved)
            return self._snapshot(
                {n: values[n].to(v.device) for n, v in start.values.items()}, step
            )

        start = self.training.parameters
        self.step, self.reviewed, self.review = state["steps"]
        self.schedule, self.reason = Schedule(**state["schedule"]), state["reason"]
        self.terms, self.scores = [state["terms"]], state["scores"]
        if self.validation is not None:
            self.best = load(*state["best"])
        self.current = self.good = load(*state["current"])  # Last, as it sets the live buffers.
        self.started -= state["seconds"]
        if not self.over:
            self._engine_state = state["engine"]
            self.training.batches.restore(self.step, state["batches"])

    def _save(self, checkpoint: Checkpoint) -> None:
        assert self.engine is not None
        with uninterrupted():
            checkpoint.write(
                {
                    "steps": (self.step, self.reviewed, self.review),
                    "schedule": asdict(self.schedule),
                    "reason": self.reason,
                    "terms": np.concatenate(self.terms),
                    "scores": self.scores,
                    "current": self.current.state(),
                    "best": self.validation and self.best.state(),
                    "seconds": time.perf_counter() - self.started,
                    "engine": None if self.over else self.engine.state(),
                    "batches": None if self.over else self.training.batches.state(),
                }
            )

    def _interruption(self, checkpoint: Checkpoint | None) -> Interrupted:
        if not self.step:
            return Interrupted("svi was interrupted before its first step")
        event = f"was interrupted after {self.step:,} steps"
        problem, message = f"it {event}", f"svi {event}"
        if checkpoint is not None:
            with suppress(KeyboardInterrupt):  # Once more, which must not cost the posterior.
                if self._whole and self.engine is not None:
                    self._save(checkpoint)
            if checkpoint.path.exists():
                message += f"; the same call resumes from {checkpoint.path}"
        return Interrupted(message, self.result(None if self.over and self._whole else problem))

    def _snapshot(self, values: dict[str, Tensor], step: int | None = None) -> _Snapshot:
        parameters = self.training.parameters.with_values(values).with_spare_buffers()
        return _Snapshot(self.step if step is None else step, parameters)

    def _engine_name(self) -> str | None:
        if not self.training.parameters.values:
            return None
        return "compiled" if self.reason is None else "eager"

    def _shortest_search(self) -> int:
        training = self.training
        dataset = training.batches.dataset
        if self.reason is not None or dataset.loader is not None or self.validation:
            return shortest_search(None)
        rows = dataset.description.rows.count / training.batches.scale
        size = sum(value.numel() for value in training.parameters.values.values())
        # Updating a parameter costs about as much as using a weight on 50 rows.
        work = int(rows * training.particles * dataset.description.size + 50 * size)
        patience = training.guide.patience if isinstance(training.guide, Guide) else 0
        return max(shortest_search(work), patience)

    def _has_changed(self) -> bool:
        """Whether torch now computes another loss than the one that was compiled."""
        assert self._signature is not None
        now = self.training.signature(self.training.parameters)
        return not torch.allclose(now, self._signature, rtol=1e-5, atol=0, equal_nan=True)

    def _go_eager(self, error: CompileError) -> None:
        if self.wanted_engine == "compiled":
            raise error
        self.engine = EagerEngine(self.training, self.current.parameters.values, None)
        self.reason = str(error)

    def _failure(self) -> FitError:
        dataset, guide = self.training.batches.dataset, self.training.guide
        parameters = self.good.parameters.with_spare_buffers()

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
            f"{problem}. This error's posterior holds the parameters of step {self.good.step}",
            self.step,
            self._posterior(self.good, problem),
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
            self.best = self.current
        self.scores[self.step] = score
        return score

    def _posterior(self, snapshot: _Snapshot, problem: str | None = None) -> Posterior:
        training, converged = self.training, self.schedule.converged
        terms = np.concatenate(self.terms)[: self.step]
        history = {"step": np.arange(1, self.step + 1)}
        history |= dict(zip(("loss", "fit", "kl"), terms.T, strict=True))
        if training.optimizer is None:
            history["lr"] = self.lr * self.schedule.factors(0, self.step)
        if self.validation is not None:
            scores = np.full(self.step + 1, np.nan)
            scores[list(self.scores)] = list(self.scores.values())
            history["validation"] = scores[1:]
        if problem is None and converged is False:
            problem = (
                f"the loss was still falling after {self.schedule.search_end:,} steps; standardise "
                "the data, raise lr, or continue with init="
            )
        diagnostics = Diagnostics(
            method="svi",
            seconds=time.perf_counter() - self.started,
            engine=self._engine_name(),
            engine_reason=self.reason,
            steps=self.step,
            converged=False if problem else converged,
            problems=(problem,) if problem else (),
        )
        dataset, parameters = training.batches.dataset, snapshot.parameters.with_spare_buffers()
        return GuidePosterior(
            dataset.model, training.guide, parameters, dataset, diagnostics, history
        )
