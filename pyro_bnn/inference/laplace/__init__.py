"""Laplace's approximation: a Gaussian around trained weights."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import biject_to

from ...capacity import require_memory
from ...distributions.tools import is_real, unwrap
from ...model.dataset import Dataset, load_dataset
from ...model.faults import explain_failure
from ...model.parameters import Parameters
from ...model.sites import Message, total_log_prob, weighted
from ...model.snapshot import snapshot
from ...posterior.diagnostics import Diagnostics
from ...posterior.fisher import whitened
from ...posterior.gaussian.jacobians import MAX_EXACT_OUTPUTS, RowFunction, RowJacobians
from ...posterior.gaussian.trace import Trace, Tracer
from ...posterior.gaussian.weights import GaussianWeights, diagonal_blocks
from ...posterior.normal import GaussianPosterior, LaplacePosterior
from ...posterior.single_pass.blocks import Block
from ...runtime import derive_seed, progress_bar, require_positive, resolve_seed
from . import sites
from .curvature import Curvature, curvatures
from .evidence import Evidence, Noise
from .mode import Potential, with_held
from .width import TrainingLoss, narrowed

__all__ = ["laplace"]


@torch.inference_mode(False)
def laplace(
    model: Callable[..., Any],
    x: Any,
    y: Any = None,
    *,
    structure: str = "kronecker",
    subset: str | Sequence[str] = "all",
    prior_precision: float | str | None = None,
    at: Mapping[str, Any] | nn.Module | None = None,
    seed: int | None = None,
    progress: bool | None = None,
) -> LaplacePosterior:
    """A Gaussian around trained weights, from the generalised Gauss-Newton matrix.

    That matrix is the curvature of the network linearised in its weights, so predictions default to
    that network too (Immer et al., 2021). Draws run through the real one can be far off.

    Args:
        model: A `BNN`, whose network holds the trained weights, or a Pyro model.
        x: The training inputs, or a `DataLoader` of inputs and targets.
        y: The targets.
        structure: `"diagonal"`; `"kronecker"`, two factors for each linear or convolutional layer
            and diagonal elsewhere; or `"full"`, one matrix over all the chosen weights.
        subset: `"all"`, `"last_layer"`, or names of sites or layers, or glob patterns. The other
            weights are held at their values.
        prior_precision: A number for every weight; `"tune"`, the number that maximises the
            marginal likelihood, raised if need be until the training rows are still predicted; or
            `"model"`, the model's own prior. The default is to tune it for trained weights, and
            the model's own where they are found here.
        at: Trained values by site, or a module that holds them. Any site without one goes to its
            mode, and a Gaussian likelihood's scale to the best marginal likelihood.
        seed: For rows with over 128 outputs, and for likelihoods without a known Fisher
            information, whose curvature is estimated.
    """
    started, seed = time.perf_counter(), 0 if seed is None else resolve_seed(seed)
    if structure not in ("diagonal", "kronecker", "full"):
        raise ValueError(f"structure must be 'diagonal', 'kronecker' or 'full', not {structure!r}")
    if isinstance(prior_precision, str) and prior_precision not in ("tune", "model"):
        raise ValueError(
            f"prior_precision must be a number, 'tune' or 'model', not {prior_precision!r}"
        )
    if not isinstance(prior_precision, str | None):
        require_positive("prior_precision", prior_precision)
    (model,) = snapshot(model)
    dataset, parameters = load_dataset(model, x, y, Parameters(), seed, trained=True)
    fit = _Fit(dataset, parameters, at, subset, seed)
    if prior_precision is None:
        prior_precision = "tune" if fit.trained.keys() >= set(fit.chosen) else "model"
    fit.require_room(structure)
    fit.find_mode()
    return fit.posterior(structure, prior_precision, started, progress)


class _Fit:
    def __init__(
        self, dataset: Dataset, parameters: Parameters, at: Any, subset: Any, seed: int
    ) -> None:
        self.dataset, self.parameters, self.seed = dataset, parameters, seed
        self.description = description = dataset.description
        self.scored = sites.scored_sites(description)
        self.trained = sites.trained_values(description, at)
        latents = description.latents
        self.values = {name: self.trained.get(name, s.typical) for name, s in latents.items()}
        self.free = [name for name in latents if name not in self.trained]
        self.noise = sites.noise_site(description, parameters, self.values, self.free)
        trace, function = self._first_row(self._jacobians(list(latents)))
        self.used, self._layers = function.sites, function.layers
        real = (name for name, site in latents.items() if is_real(site.support))
        weights = [name for name in real if name in self.used or name in self.trained]
        self.chosen = sites.choose(subset, weights, function.graph, trace.weights)
        if not set(self.chosen) & set(self.used):
            raise ValueError("no real-valued site that laplace was given reaches the likelihood")
        self.others = [name for name in self.free if name not in weights and name != self.noise]
        """Scales and the like, which each get a Gaussian of their own."""

    def require_room(self, structure: str) -> None:
        """Before any long work."""
        shapes = {name: self.values[name].shape for name in self.chosen}
        used = [name for name in self.used if name in shapes]
        layers = [layer for layer in self._layers if next(iter(layer.shapes)) in shapes]
        size = sum(part.memory for part in curvatures(structure, shapes, used, layers))
        count = sum(shape.numel() for shape in shapes.values())
        require_memory(
            f"a {structure} covariance over {count:,} weights",
            size,
            self.values[self.chosen[0]].device,
            "use subset='last_layer', or name fewer layers",
        )

    def find_mode(self) -> None:
        alone = not any(name in self.used for name in self.free if name != self.noise)
        free = [name for name in self.free if not (alone and name == self.noise)]
        if free:
            self.values |= self._potential(free).mode(self.values)
        if alone and self.noise:  # The evidence sets it in closed form, from any start.
            self.values[self.noise] = torch.ones_like(self.values[self.noise])

    def posterior(
        self, structure: str, prior_precision: Any, started: float, progress: bool | None
    ) -> LaplacePosterior:
        jacobians = self._jacobians(self.chosen)
        function = self._first_row(jacobians)[1]
        shapes = {name: self.values[name].shape for name in self.chosen}
        parts = curvatures(structure, shapes, function.sites, function.layers)
        messages = sites.messages_at(self.description, self.parameters, self.values)
        priors = {n: sites.prior_moments(messages[n], prior_precision == "model") for n in shapes}
        log_likelihood, squares, count = self._add_up(jacobians, parts, structure, progress)
        spectra = [part.spectrum({n: scale for n, (_, scale) in priors.items()}) for part in parts]
        offsets = ((self.values[n].flatten() - mean) / scale for n, (mean, scale) in priors.items())
        evidence = Evidence(
            log_likelihood,
            torch.cat([each.values.flatten() for each in spectra]),
            sum(float(offset.double().square().sum()) for offset in offsets),
            Noise(squares, count, _log_prior(messages[self.noise])) if self.noise else None,
        )
        given = {"tune": None, "model": 1.0}.get(prior_precision, prior_precision)
        log_precision, log_ratio = evidence.maximise(None if given is None else float(given))
        log_evidence, gain = evidence(log_precision, log_ratio), math.exp(-2 * log_ratio)
        many = function.size > MAX_EXACT_OUTPUTS and structure != "full"
        method = "single_pass" if many else "linearised"

        @lru_cache(1)
        def blocks(log_precision: float) -> tuple[Block, ...]:
            precision = math.exp(log_precision)
            return tuple(each.block(1 / (each.values * gain + precision)) for each in spectra)

        variances = {}
        if self.noise:
            self.values[self.noise] = self.values[self.noise] * math.exp(log_ratio)
            variances[self.noise] = torch.full_like(self.values[self.noise], 0.5 / count)
        if self.others:
            variances |= self._potential(self.others).variances(self.values)
        if prior_precision == "tune":
            log_precision = narrowed(log_precision, self._training_loss(blocks, method))
        uncertain = [name for name in self.values if name in shapes or name in variances]
        weights = self._weights(uncertain, (*blocks(log_precision), *diagonal_blocks(variances)))
        held = {name: value for name, value in self.values.items() if name not in uncertain}
        dataset = with_held(self.dataset, held)
        precision = float(given or math.exp(log_precision))
        return LaplacePosterior(
            dataset.model,
            weights,
            held,
            self.parameters,
            dataset,
            Diagnostics(method="laplace", seconds=time.perf_counter() - started),
            default_method=method,
            prior_precision=None if prior_precision == "model" else precision,
            log_evidence=log_evidence,
        )

    def _training_loss(
        self, blocks: Callable[[float], tuple[Block, ...]], method: str
    ) -> Callable[[float], float]:
        """By the log of the prior precision, with only the weights uncertain."""
        held = {name: value for name, value in self.values.items() if name not in self.chosen}
        loss = TrainingLoss(with_held(self.dataset, held), self.parameters, self.values)

        def posterior(log_precision: float, rows: Dataset) -> GaussianPosterior:
            weights = self._weights(self.chosen, blocks(log_precision))
            diagnostics = Diagnostics(method="laplace")
            return GaussianPosterior(
                rows.model, weights, held, self.parameters, rows, diagnostics, default_method=method
            )

        return lambda log_precision: loss(partial(posterior, log_precision))

    def _add_up(
        self, jacobians: RowJacobians, parts: list[Curvature], structure: str, progress: bool | None
    ) -> list[float]:
        """Fill `parts` in one pass over the rows, and return the sums that `_read` gives."""
        totals: Any = 0.0

        def is_flat(layer: Any) -> bool:
            return structure == "full" or (structure == "diagonal" and layer.positions > 1)

        with progress_bar("laplace", self.description.rows.count, progress) as bar:
            for index, block in enumerate(self.dataset.blocks()):
                seed = derive_seed(self.seed, index)
                for function, jacobian in jacobians.over(self.description, block, is_flat, seed):
                    for part in parts:
                        part.add(jacobian, 1 / function.copies)
                    totals += torch.stack(jacobian.extras).double().sum(1) / function.copies
                    if not totals.isfinite().all():
                        cause = explain_failure(self.dataset, self.parameters, self.values)
                        raise ValueError(f"laplace cannot score the rows: {cause}")
                    bar.update(len(jacobian.values))
        return totals.tolist()

    def _read(self, messages: dict[str, Message]) -> tuple[list[Tensor], list[Tensor]]:
        """The whitened outputs; and the log likelihood, the squared residuals, and their number."""
        scored = [messages[name] for name in self.scored]
        log_likelihood: Any = sum(map(total_log_prob, scored))
        sums = [_residuals(msg) for msg in scored] if self.noise else [(log_likelihood * 0,) * 2]
        outputs = [part for msg in scored for part in whitened(msg)]
        return outputs, [
            log_likelihood,
            *(torch.stack(each).sum() for each in zip(*sums, strict=True)),
        ]

    def _jacobians(self, names: list[str]) -> RowJacobians:
        held = {name: value for name, value in self.values.items() if name not in names}
        tracer = Tracer(with_held(self.dataset, held).model, self.parameters, self._weights(names))

        def outputs(result: Any) -> Any:
            return [node for node in result[0] if node.is_uncertain], result[1]

        return RowJacobians(tracer, self._read, outputs, draws=True)

    def _first_row(self, jacobians: RowJacobians) -> tuple[Trace, RowFunction]:
        return jacobians.function(self.description, self.dataset.data)

    def _weights(self, names: list[str], blocks: Any = ()) -> GaussianWeights:
        supports = {name: self.description.sites[name].support for name in names}
        loc = {name: biject_to(supports[name]).inv(self.values[name]) for name in names}
        constrained = {name: each for name, each in supports.items() if not is_real(each)}
        return GaussianWeights(loc, blocks, constrained, linearise=True)

    def _potential(self, free: list[str]) -> Potential:
        held = {name: value for name, value in self.values.items() if name not in free}
        return Potential(self.dataset, self.parameters, held, any(n in self.used for n in free))


def _residuals(msg: Message) -> tuple[Tensor, Tensor]:
    normal, mask = unwrap(msg["fn"], msg["mask"])
    squares = ((msg["value"] - normal.loc) / normal.scale).square()
    inner = (1,) * msg["fn"].event_dim
    scale = msg["scale"]
    scale = scale.reshape(*scale.shape, *inner) if isinstance(scale, Tensor) else scale
    each = {"scale": scale, "mask": mask}
    return weighted(each, squares), weighted(each, torch.ones_like(squares))


def _log_prior(msg: Message) -> Callable[[float], float]:
    def log_prior(log_ratio: float) -> float:
        return float(msg["fn"].log_prob(msg["value"] * math.exp(log_ratio)).sum()) + log_ratio

    return log_prior
