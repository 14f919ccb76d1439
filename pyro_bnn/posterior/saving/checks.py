"""What a file notes of the model, and the comparison with the model that it is loaded into."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ...model.bnn import BNN
from ...model.data import Data, as_called
from ...model.parameters import Parameters
from ...model.snapshot import without_handlers
from .probes import HINT, Mismatch, make_probe, require_same_numbers, require_same_sites

Checks = dict[str, Any]


def make_checks(
    model: Callable[..., Any],
    example: Data | None,
    parameters: Parameters,
    draw: Mapping[str, Tensor],
) -> Checks:
    """Without an example the model cannot run, so only a `BNN` shows anything: its parts."""
    lifted = _lifted(model)
    checks: Checks = {}
    if example is not None:
        checks["model"] = make_probe(model, example, parameters, draw)
    elif lifted is not None:
        checks["weights"] = make_probe(lifted.draw_weights, as_called((), {}), parameters, draw)
        checks["parts"] = _parts(lifted)
    if lifted is not None:
        checks["constants"] = _constants(lifted)
    return checks


def require_same_structure(checks: Checks, model: Callable[..., Any], example: Data | None) -> None:
    """Call it inside `Parameters.running`."""
    if (probed := _probed(checks, model, example)) is not None:
        require_same_sites(*probed, "model")


def require_same_behaviour(
    checks: Checks, model: Callable[..., Any], example: Data | None, parameters: Parameters
) -> None:
    lifted = _lifted(model)
    if lifted is not None:
        for name, now in _constants(lifted).items():
            before = checks.get("constants", {}).get(name, now)
            if max(abs(a - b) for a, b in zip(before, now, strict=True)) > 1e-6 * before[1]:
                raise Mismatch(
                    f"the network's frozen tensor {name!r} has other values than when it was "
                    f"saved. The file does not hold them: load them into the network first. {HINT}"
                )
        if "parts" in checks:
            parts = _parts(lifted)
            for name in checks["parts"] | parts:
                if (then := checks["parts"].get(name)) != parts.get(name):
                    raise Mismatch(
                        f"the model has {parts.get(name)} for its {name}, but it was saved with "
                        f"{then}. {HINT}"
                    )
    if (probed := _probed(checks, model, example)) is not None:
        require_same_numbers(*probed, parameters, "model")


def _probed(
    checks: Checks, model: Callable[..., Any], example: Data | None
) -> tuple[dict[str, Any], Callable[..., Any], Data] | None:
    if "model" in checks and example is not None:
        return checks["model"], model, example
    if "weights" not in checks:
        return None
    if (lifted := _lifted(model)) is None:
        raise Mismatch("the posterior was saved from a BNN, and this model is none")
    return checks["weights"], lifted.draw_weights, as_called((), {})


def _lifted(model: Callable[..., Any]) -> BNN | None:
    inner = without_handlers(model)
    return inner if isinstance(inner, BNN) else None


def _constants(model: BNN) -> dict[str, list[float]]:
    """The sum of each frozen tensor and buffer, and that of its magnitudes."""
    net = model.copy_network()
    trainable = {id(net.get_parameter(name)) for name in model.weight_names}
    return {
        name: [float(each.sum(dtype=torch.float64)) for each in (finite, finite.abs())]
        for name, tensor in net.state_dict(keep_vars=True).items()
        if isinstance(tensor, Tensor) and tensor.is_floating_point() and id(tensor) not in trainable
        for finite in [tensor.detach().nan_to_num(0, 0, 0)]
    }


def _settings(layer: nn.Module) -> str:
    names = "p", "negative_slope", "stride", "padding", "dilation"
    found = ", ".join(f"{name}={vars(layer)[name]}" for name in names if name in vars(layer))
    return found and f"({found})"


def _parts(model: BNN) -> dict[str, Any]:
    """The kind of each of torch's own layers, and the likelihood with its fixed numbers."""
    parts: dict[str, Any] = {
        f"layer {name!r}": type(layer).__name__ + _settings(layer)
        for name, layer in model.copy_network().named_modules()
        if type(layer).__module__.startswith("torch.nn.") and not [*layer.children()]
    }
    likelihood = model.likelihood
    parts["likelihood"] = type(likelihood).__name__
    for name in ("scale", "df"):
        if isinstance(value := getattr(likelihood, name, None), int | float):
            parts[f"likelihood's {name}"] = float(f"{value:.5g}")
    return parts
