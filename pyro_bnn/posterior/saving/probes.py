"""A Pyro program's sites, and what it computes at fixed values of them: to notice a change.

The values are in the file, so no comparison rests on a random generator.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor

from ...distributions.tools import is_real, typical_value, unwrap
from ...guides.dropout.model import KEY
from ...model.data import Data
from ...model.parameters import Parameters
from ...model.sites import Message, Sites, element_log_prob, is_factor, run
from ..outputs import mean_of

Probe = dict[str, Any]
_PATTERN = 1021
"""A larger site repeats this many values. A prime, so that a matrix's rows differ."""
_PICKS = 32
"""Part of the saved format."""
HINT = "To load it regardless, pass check=False"


class Mismatch(ValueError):
    """The model, guide or data are not those that were saved."""


def make_probe(
    program: Callable[..., Any], data: Data, parameters: Parameters, draw: Mapping[str, Tensor]
) -> Probe:
    """The sites take their values from `draw`, or else from their own distribution."""
    sites: Probe = {}

    def choose(msg: Message) -> Tensor | None:
        if _is_point(msg):
            return None
        name, fn = msg["name"], msg["fn"]
        typical = _typical(fn)
        given = draw.get(name, typical)
        values = (given if given.numel() == typical.numel() else typical).flatten().to(typical)
        sites[name] = _outline(typical)
        sites[name]["values"] = values[:_PATTERN] if is_real(fn.support) else values
        return _value(sites[name]).to(typical)

    with parameters.running(0), torch.no_grad(), Sites(choose):
        data.call(program)
    first = _read(program, data, parameters, sites, 0)
    # What rounding or the program's own random numbers can change is no sign of anything.
    second = _read(program, data, parameters, sites, 1, jitter=True)
    readings = {
        name: {
            kind: {"values": values.tolist(), "slack": 20 * float((values - other).abs().max())}
            for kind, values in found.items()
            if (other := second.get(name, {}).get(kind)) is not None and len(other) == len(values)
        }
        for name, found in first.items()
    }
    on_gpu = any(site["values"].device.type != "cpu" for site in sites.values())
    return {"sites": sites, "readings": readings, "on_gpu": on_gpu}


def require_same_sites(probe: Probe, program: Callable[..., Any], data: Data, label: str) -> None:
    """Call it inside `Parameters.running`. A site is refused before the program trips over it."""
    saved = probe["sites"]

    def choose(msg: Message) -> Tensor | None:
        name = msg["name"]
        if _is_point(msg):
            return None
        if name not in saved:
            raise Mismatch(f"the {label} has the site {name!r}, but the saved one had {[*saved]}")
        typical = _typical(msg["fn"])
        for key, found in _outline(typical).items():
            if found != saved[name][key]:
                raise Mismatch(
                    f"the site {name!r} has {key} {_shown(found)} in this {label}, but it was "
                    f"saved with {key} {_shown(saved[name][key])}"
                )
        return _value(saved[name]).to(typical)

    try:
        with torch.no_grad(), Sites(choose) as sites:
            data.call(program)
    except Mismatch:
        raise
    except Exception as error:
        raise Mismatch(
            f"the {label} does not run on inputs like those that were fitted: {error}"
        ) from error
    for name in [
        *saved,
        *(name for name, each in probe["readings"].items() if "value" not in each),
    ]:
        if name not in sites.messages:
            raise Mismatch(f"the {label} lacks the saved site {name!r}; it has {[*sites.messages]}")


def require_same_numbers(
    probe: Probe, program: Callable[..., Any], data: Data, parameters: Parameters, label: str
) -> None:
    sites = probe["sites"]
    found = _read(program, data, parameters, sites, 0)
    values = [*data.tensors.values(), *(site["values"] for site in sites.values())]
    if any(value.is_floating_point() and value.element_size() < 4 for value in values):
        tolerance = 1e-1
    else:  # GPUs multiply and convolve in reduced precision.
        on_gpu = probe["on_gpu"] or any(value.device.type != "cpu" for value in values)
        tolerance = 1e-2 if on_gpu else 1e-4
    for name, current in found.items():
        if name not in probe["readings"] and "value" not in current:
            raise Mismatch(
                f"the {label} scores the site {name!r}, and the saved one did not. {HINT}"
            )
        readings = probe["readings"].get(name, {})
        for kind, reading in readings.items():
            before = torch.tensor(reading["values"], dtype=torch.float64, device="cpu")
            now = current.get(kind)
            size = float(before.abs().max()) + (kind == "log_prob")
            limit = tolerance * size + reading["slack"]
            if now is None or now.shape != before.shape or (now - before).abs().max() > limit:
                cause = _cause(label, kind, is_latent=name in sites and "mean" not in readings)
                raise Mismatch(
                    f"the {label} is not the one that was saved: at the same values, the site "
                    f"{name!r} has another {cause}. {HINT}"
                )


def _cause(label: str, kind: str, *, is_latent: bool) -> str:
    if kind == "value":
        return "value"
    if label != "model":
        return "distribution"
    if is_latent:
        return "prior"
    if kind == "mean":
        return "mean, so a layer, an activation, a frozen weight or the likelihood has changed"
    return "density, so the likelihood or its noise has changed"


def _read(
    program: Callable[..., Any],
    data: Data,
    parameters: Parameters,
    sites: Probe,
    seed: int,
    *,
    jitter: bool = False,
) -> dict[str, dict[str, Tensor]]:
    with parameters.running(seed), torch.no_grad():
        # Dropout hashes its key, so there the least change would draw other masks.
        values = {name: _value(site, jitter=jitter and name != KEY) for name, site in sites.items()}
        return {name: _readings(msg) for name, msg in run(program, data, values).items()}


def _readings(msg: Message) -> dict[str, Tensor]:
    if _is_point(msg):
        found = {"value": msg["value"]}
    else:
        found = {}
        if msg["is_observed"] and not is_factor(msg):
            with suppress(ValueError):
                found["mean"] = mean_of(msg)
        scale = 1 if isinstance(msg["scale"], Tensor) else msg["scale"]
        with suppress(NotImplementedError):
            found["log_prob"] = element_log_prob(msg) * scale
    return {kind: _picks(tensor) for kind, tensor in found.items() if tensor.numel()}


def _picks(tensor: Tensor) -> Tensor:
    """Some elements, evenly spread, and the mean of all."""
    flat = tensor.flatten().nan_to_num(0, 0, 0)
    step = -(-len(flat) // _PICKS)
    return torch.cat([flat[::step].double(), flat.mean(0, True, dtype=torch.float64)]).cpu()


def _is_point(msg: Message) -> bool:
    return isinstance(unwrap(msg["fn"])[0], dist.Delta)


def _typical(fn: Any) -> Tensor:
    value = typical_value(fn)
    return fn.sample() if value is None else value


def _outline(value: Tensor) -> dict[str, Any]:
    return {"shape": list(value.shape), "dtype": str(value.dtype).removeprefix("torch.")}


def _value(site: dict[str, Any], *, jitter: bool = False) -> Tensor:
    values, shape = site["values"], torch.Size(site["shape"])
    if jitter and values.is_floating_point() and not torch.equal(values, values.round()):
        values = values * (1 + torch.finfo(values.dtype).eps * torch.randn_like(values))
    return values.repeat(-(-shape.numel() // max(len(values), 1)))[: shape.numel()].reshape(shape)


def _shown(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value
