"""Single-pass and linearised outputs for blocks of rows, and what is kept between calls."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...model.data import Data
from ...model.description import BLOCK_ELEMENTS, Description
from ...model.parameters import Parameters
from ...model.sites import Message
from ...runtime import progress_bar
from ..evaluation import Run
from ..input_noise import InputNoise
from ..new_rows import Rows
from ..single_pass.moments import Moments
from ..tracing.module import to_function
from .head import Head, read_site, roots_of
from .jacobians import MAX_EXACT_OUTPUTS, RowJacobians
from .linearised import LinearisedModel, exact_roots
from .outputs import Outputs, parts_of, scale_roots
from .staging import stage
from .trace import Recent, Trace, Traced, Tracer
from .weights import GaussianWeights

_LARGER_BLOCKS = 4

Program = Callable[..., Outputs]
"""From a block's tensors, and then its inputs' variances."""


class Method(NamedTuple):
    name: str
    covariance: str = "diagonal"
    scale: float = 1.0
    """On the variance of the network's outputs."""


class TooManyOutputs(ValueError):
    """A backward pass for each would take too long."""


class Predictor:
    def __init__(self, weights: GaussianWeights) -> None:
        self.weights = weights
        self._linearised = LinearisedModel()
        self.shortcuts: Recent[Shortcut] = Recent()
        self._programs: Traced[Program] = Traced()

    def tracer(self, rows: Rows) -> Tracer:
        return Tracer(rows.dataset.model, rows.parameters, self.weights)

    def linearised_run(self, model: Callable[..., Any], parameters: Parameters, data: Data) -> Run:
        return self._linearised.on(Tracer(model, parameters, self.weights), data)

    def program(
        self, rows: Rows, site: str, method: Method, block: Data, noise: InputNoise
    ) -> tuple[Trace, Program]:
        key: Hashable = id(rows.dataset.model), site, method, tuple(noise.variances)
        return self._programs.get(key, block, partial(self._make, rows, site, method, block, noise))

    def row_cost(self, description: Description, method: Method) -> int:
        if method.covariance != "full":  # With no draws beside it, a block can be larger.
            return description.row_cost // _LARGER_BLOCKS + 1
        matrices = [mean for mean in self.weights.loc.values() if mean.dim() == 2]
        width = max((min(mean.shape) for mean in matrices), default=1)
        return max(description.row_cost * width // 8, width * width // 2)

    def _make(
        self, rows: Rows, site: str, method: Method, block: Data, noise: InputNoise
    ) -> tuple[Trace, Program]:
        description, tracer = rows.dataset.description, self.tracer(rows)
        read = reader(description, site)
        trace = tracer(block, read, noisy=noise.variances)
        head, names, axes = Head(trace.result), list(block.tensors), description.rows.input_axes
        noisy = {names.index(name): axes.get(name) for name in noise.variances}

        def with_axes(variances: Any) -> dict[int, tuple[Tensor, int | None]]:
            return {at: (v, noisy[at]) for at, v in zip(noisy, variances, strict=True)}

        def finish(roots: list[Moments], fixed: list[Tensor]) -> list[Any]:
            return [list(map(parts_of, roots)), fixed, head.summary(roots, fixed)]

        if method.name == "single_pass":
            graph = stage(
                trace,
                head,
                self.weights,
                list(block.tensors.values()),
                finish,
                full=method.covariance == "full",
                scale=method.scale,
                variances=with_axes(noise.variances.values()),
            )
            forward = to_function(graph)
            return trace, lambda *tensors: Outputs(head, *forward(*tensors))

        body = trace.graph([head.roots, head.fixed])
        jacobians = RowJacobians(
            tracer, read, lambda r: (roots_of(r["msg"]), []), noisy=noise.variances
        )
        if (size := jacobians.function(description, block)[1].size) > MAX_EXACT_OUTPUTS:
            raise TooManyOutputs(
                f"a row has {size:,} outputs, too many for the exact linearised predictive"
            )
        empty = block.with_tensors([torch.empty(0)] * len(names))

        def linearised(*tensors: Tensor) -> Outputs:
            with torch.inference_mode(False), torch.no_grad():  # A link's slope needs autograd.
                tensors = tuple(each.clone() if each.is_inference() else each for each in tensors)
                data, variances = empty.with_tensors(tensors), with_axes(tensors[len(names) :])
                means, fixed = body(*tensors[: len(names)], *self.weights.loc.values())
                roots = (
                    exact_roots(jacobians, self.weights, description, data, means, variances)
                    if means
                    else []
                )
                return Outputs(head, *finish(scale_roots(head, roots, method.scale), fixed))

        return trace, linearised


def reader(description: Description, site: str) -> Callable[[dict[str, Message]], Any]:
    kind = description.sites[site].kind
    if kind not in ("observed", "deterministic"):
        raise ValueError(f"the site {site!r} is {kind}; for its draws use sample")
    return lambda sites: read_site(sites[site], kind == "observed")


class Passes:
    """One site's outputs at some rows. They are kept, unless smaller blocks are asked for."""

    def __init__(
        self,
        predictor: Predictor,
        rows: Rows,
        site: str,
        method: Method,
        noise: InputNoise | None = None,
        progress: bool | None = False,
    ) -> None:
        self.predictor, self.rows, self.site, self.method = predictor, rows, site, method
        self.description = rows.dataset.description
        self._noise, self._progress = noise or InputNoise({}), progress
        self._found: dict[int, list[Outputs]] = {}

    def outputs(self, row_cost: int = 0) -> list[Outputs]:
        own = self.predictor.row_cost(self.description, self.method)
        fits = row_cost <= own or row_cost * self.description.rows.count <= BLOCK_ELEMENTS
        key = 0 if fits else row_cost
        if key not in self._found:
            self._found[key] = self._run(max(own, key))
        return self._found[key]

    def _run(self, row_cost: int) -> list[Outputs]:
        dataset = replace(self.rows.dataset, description=replace(self.description, row_cost=1))
        found = []
        with progress_bar("predict", self.description.rows.count, self._progress) as bar:
            for block, noise in self._noise.beside(dataset, dataset.blocks(row_cost)):
                program = self.predictor.program(self.rows, self.site, self.method, block, noise)[1]
                tensors = [*block.tensors.values(), *noise.variances.values()]
                found.append(program(*(tensor.contiguous() for tensor in tensors)))
                bar.update(self.description.count_rows(block))
        return found

    def shortcut(self, x: Tensor) -> "Shortcut | None":
        """A way to skip all but the arithmetic for another tensor like `x`, where that is safe."""
        data, noise = self.rows.dataset.data, self._noise
        alike = [(t.shape, t.dtype, t.device) for t in (x, *data.tensors.values())]
        if len(alike) != 2 or alike[0] != alike[1] or len(self.outputs()) > 1 or noise.variances:
            return None
        trace, program = self.predictor.program(self.rows, self.site, self.method, data, noise)
        return None if trace.guards else Shortcut(program, self.site, self.description)


@dataclass(frozen=True)
class Shortcut:
    program: Program
    site: str
    description: Description
