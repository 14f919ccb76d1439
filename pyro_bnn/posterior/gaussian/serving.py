"""The single pass as a plain module, for any number of rows."""

import keyword
import re
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx
from torch.utils import _pytree as pytree

from ...model.data import Data
from ..new_rows import Rows
from ..single_pass.moments import Moments
from ..tracing.graph import Graph, TraceError
from ..tracing.module import for_any_rows, to_module
from .head import Head
from .predictor import Method, Predictor, reader
from .staging import stage

# A count that equals some width can change what is recorded, so there is a second try.
_COUNTS = ((2, 3, 5), (7, 11, 13))


def with_two_rows(x: Any) -> Any:
    """One row shows nothing of which axes hold the rows, so it is repeated."""
    arrays = [leaf for leaf in pytree.tree_leaves(x) if isinstance(leaf, Tensor | np.ndarray)]
    if any(array.shape[:1] not in ((), (1,)) for array in arrays):
        return x
    return pytree.tree_map_only((Tensor, np.ndarray), lambda a: a[[0, 0]] if a.ndim else a, x)


@torch.inference_mode(False)
def as_module(predictor: Predictor, rows: Rows, site: str, method: Method) -> fx.GraphModule:
    description, tracer = rows.dataset.description, predictor.tracer(rows)
    example, axes = rows.dataset.data, description.rows.input_axes
    if not axes and description.rows.count > 1:
        raise ValueError(f"a module needs rows that stand alone, but {description.rows.entangled}")
    if not axes:
        raise ValueError("the example needs at least two rows, to show which axes hold them")

    def record(count: int) -> Graph:
        data = example.take(axes, torch.arange(count) % description.count_rows(example))
        trace = tracer(data, reader(description, site), any_data=True)
        if trace.guards:
            raise TraceError(
                "Python reads values of the inputs, so the model's path may change with them and "
                "no one graph can serve it"
            )
        head, tensors = Head(trace.result), list(data.tensors.values())

        def finish(roots: list[Moments], fixed: list[Tensor]) -> dict[str, Tensor]:
            return _served(head, head.summary(roots, fixed), roots)

        full = method.covariance == "full"
        return stage(trace, head, predictor.weights, tensors, finish, full=full, scale=method.scale)

    try:
        graph = for_any_rows(list(map(record, _COUNTS[0])), _COUNTS[0])
    except TraceError:
        graph = for_any_rows(list(map(record, _COUNTS[1])), _COUNTS[1])
    first = next(iter(axes))
    module = to_module(
        graph, _names(example), rows=(list(example.tensors).index(first), axes[first])
    )
    for name, buffer in module.named_buffers(remove_duplicate=False):
        # Neither shared with the posterior, nor in a layout that an export takes for a view.
        setattr(module, name, buffer.clone(memory_format=torch.contiguous_format))
    return module.eval()


def _served(head: Head, summary: dict[str, Tensor], roots: list[Moments]) -> dict[str, Tensor]:
    if not head.is_classes:
        epistemic, aleatoric = summary["epistemic"], summary["variance"]
        variances = {"epistemic": epistemic, "aleatoric": aleatoric}
        return {"mean": summary["mean"], "variance": epistemic + aleatoric} | variances
    if head.logits is None:
        return {"probs": summary["mean"]}
    logits = roots[head.logits]
    return {"probs": summary["mean"], "logit_mean": logits.mean, "logit_variance": logits.variance}


def _names(data: Data) -> list[str]:
    """The keywords of `x`, where it has any."""
    names: list[Any] = []
    for path in data.tensors:
        name = re.sub(r"\W+", "_", re.sub(r"^\w+\['(\w+)'\]$", r"\1", path)).strip("_")
        usable = name.isidentifier() and not keyword.iskeyword(name) and name not in names
        names.append(name if usable else f"input_{len(names)}")
    return names
