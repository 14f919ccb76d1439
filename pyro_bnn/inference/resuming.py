"""The identity of an SVI fit, which its checkpoint must share."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ..model.dataset import load_dataset
from ..model.sites import total_log_prob
from ..objectives.elbo import run_guide
from .fit import Fit
from .identity import at_fixed_point, identify, identify_rows, measured
from .training import Training, is_optax
from .updates import make_update

_PLAIN = bool, int, float, str


def identify_fit(fit: Fit, options: Mapping[str, Any]) -> dict[str, Any]:
    """`options` are those that `fit` was planned with."""
    training = fit.training
    dataset, parameters = training.batches.dataset, training.parameters
    found = {name: options[name] for name in ("steps", "batch_size", "particles", "engine")}
    found["lr"] = options["lr"] and float(options["lr"])
    found |= identify(dataset, parameters, options["init"])
    loader = dataset.loader
    found["DataLoader"] = None
    if loader is not None:
        found["DataLoader"] = [loader.batch_size, loader.drop_last, type(loader.sampler).__name__]
    found["guide"] = _guide(training, steady="digests" in found["data"])
    found["loss"] = None if training.loss is None else _settings(training.loss)
    if "digests" in found["data"]:  # A function, or a guide's own term, shows only in its value.
        found["objective"] = measured(training.signature(at_fixed_point(parameters)))
    found["optimizer"] = None if training.optimizer is None else _optimizer(training)
    found["validation"] = None
    if fit.validation is not None:
        spare = parameters.with_spare_buffers()
        held_out, _ = load_dataset(dataset.model, *fit.validation, spare, 0)
        found["validation"] = identify_rows(held_out)
    return found


def _settings(thing: Any) -> list[Any]:
    """Its class, and those of its attributes that are numbers or text."""
    attributes = getattr(thing, "__dict__", {}).items()
    return [type(thing).__name__, {name: v for name, v in attributes if type(v) in _PLAIN}]


def _guide(training: Training, *, steady: bool) -> dict[str, Any]:
    """Its settings and shapes, and a draw if the rows that it may read are `steady`."""
    guide, parameters = training.guide, training.parameters
    found: dict[str, Any] = {
        "settings": list(map(_settings, guide.modules())) if isinstance(guide, nn.Module) else [],
        "shapes": {name: list(value.shape) for name, value in parameters.values.items()},
    }
    if not steady:
        return found
    with at_fixed_point(parameters).running(0), torch.no_grad():
        sites = run_guide(guide, training.batches.dataset.description.sample).items()
        draw = {name: measured([msg["value"], total_log_prob(msg)]) for name, msg in sites}
    return found | {"draw": draw}


def _optimizer(training: Training) -> dict[str, Any]:
    """The program of an optax one. Any other shows its settings and its state after one step."""
    parameters = at_fixed_point(training.parameters)
    if not parameters.values:
        return {}
    if is_optax(training.optimizer):
        from ..compile.backend import on_device  # These import JAX.
        from ..compile.frozen import FrozenOptimizer

        with on_device(torch.device("cpu")):
            return {"program": FrozenOptimizer(training.optimizer, parameters.learned).digest}
    leaves = {name: value.requires_grad_() for name, value in parameters.values.items()}
    update = make_update(training, leaves)
    for leaf in leaves.values():
        leaf.grad = 1000 * leaf.detach()  # Large enough to be clipped.
    with training.parameters.running(0):
        update.step(0.0)
    state = tree_leaves(update.state())
    return {
        "settings": [leaf for leaf in state if isinstance(leaf, _PLAIN)],
        "step": measured([*leaves.values(), *(t for t in state if isinstance(t, Tensor))]),
    }
