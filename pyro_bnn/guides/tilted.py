"""Weights drawn from prior times guide, so that a prior acts in the forward pass."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from numbers import Real
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from ..distributions.tools import is_real, unwrap
from ..model.description import Description
from ..model.sites import Message
from ..runtime import require_positive
from .factorised import key
from .layers import Layer, find_layers
from .mean_field import MeanField


def second_moment_rule(layer: Layer, loc: Tensor, variance: Tensor, depth: int) -> Tensor:
    """It caps a unit's variance at what its means leave of 2, and keeps a little at all times."""
    moment = layer.by_unit(loc.square())
    room = torch.maximum(2 - moment, 0.2 * moment / depth)
    return (1 / room - 1 / variance).relu()


def published_rule(layer: Layer, loc: Tensor, variance: Tensor, depth: int) -> Tensor:
    """Its prior shrinks with the guide, which would collapse if its gradient knew of that."""
    room = (2 - (1 - 1 / math.pi) * layer.by_unit(loc).square()).abs().clamp(min=1e-4)
    return (1 / room - 1 / variance.detach()).abs()


RULES = {"second_moment": second_moment_rule, "published": published_rule}
"""From a layer's means and each unit's summed variance to the prior's precision over the fan-in."""

# Where a rule leaves a unit alone and no other prior acts, it is scored as if under this one.
_FLAT = 1e-2


class Tilted(MeanField):
    """A mean-field guide times a normal prior (McGregor et al., 2019).

    The self-stabilising prior follows the guide's means, and sets each unit's variance so that the
    signal of a ReLU network keeps its size from layer to layer. It acts on linear and convolutional
    layers with their biases, and a fixed prior on every site of real values. All other sites are
    as under `MeanField`.

    Training scores the draws against the tilting prior, which gives no bound for the model. The
    posterior's `free_energy()` scores them against the model's own prior.

    Args:
        model: The model to fit.
        tilt: The self-stabilising rule, `"second_moment"` or `"published"`; a fixed prior, as a
            `Normal` or its standard deviation; or None for the model's prior alone.
        combined: Whether the model's prior multiplies `tilt`. A prior that follows the guide does
            not regularise.
        init_scale: Each weight's standard deviation at the start, before it is tilted.
        options: As for `MeanField`.
    """

    trains_on_bound = False

    def __init__(
        self,
        model: Callable[..., Any],
        *,
        tilt: Any = "second_moment",
        combined: bool = True,
        init_scale: float | None = None,
        **options: Any,
    ) -> None:
        super().__init__(model, init_scale=init_scale, **options)
        self.rule: str | None = None
        self.fixed: tuple[float, float] | None = None
        if isinstance(tilt, Real):
            require_positive("tilt", tilt)
            self.fixed = 0.0, float(tilt)
        elif isinstance(tilt, torch.distributions.Normal) and tilt.batch_shape.numel() == 1:
            self.fixed = float(tilt.loc), float(tilt.scale)
        elif isinstance(tilt, str) and tilt in RULES:
            self.rule = tilt
        elif tilt is not None:
            raise ValueError(
                f"tilt must be one of {list(RULES)}, a number, a Normal or None, not {tilt!r}"
            )
        elif not combined:
            raise ValueError("with tilt=None and combined=False there is no prior at all")
        self.combined = combined

    def setup(self, description: Description) -> None:
        super().setup(description)
        real = [name for name, site in self.sites.items() if is_real(site.support)]
        layers, sites = find_layers(description, real)
        self.depth = len(layers)
        self.layers = {
            name: layer
            for layer in layers.values()
            for name in filter(None, (layer.weight, layer.bias))
        }
        """The layer of each site that is a layer's weight or bias."""
        if self.rule and not self.layers:
            raise ValueError(
                "the self-stabilising prior needs a latent weight in a linear or convolutional "
                "layer (`@`, `F.linear` or `F.conv*`), and the model has none; use MeanField"
            )
        self.tilted = list(self.layers if self.rule else real)
        for name in self.tilted:
            prior = unwrap(sites[name]["fn"])[0]
            precision = self.loc(name).new_full((), self.fixed[1] ** -2 if self.fixed else 0.0)
            # A scale that is latent or learned is not known until the model runs.
            is_fixed = (
                isinstance(prior, torch.distributions.Normal) and not prior.scale.requires_grad
            )
            if self.combined and is_fixed:
                uniform = bool(prior.scale.min() == prior.scale.max())
                precision = precision + (prior.scale.min() if uniform else prior.scale) ** -2
            self.register_buffer(key("precision", name), precision)

    def scale(self, name: str) -> Tensor:
        """A site's standard deviation, once it is tilted."""
        return self._tilted(name, {})[0]

    def draw(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        values: dict[str, Tensor] = {}
        known: dict[str, Tensor] = {}
        for name in self.sites:
            scale, pull = self._tilted(name, known)
            with pyro.poutine.infer_config(config_fn=lambda _, pull=pull: {"tilt": pull}):
                values[name] = self.draw_normal(name, self.loc(name), scale)
        return values

    @contextmanager
    def training_context(self, drawn: Mapping[str, Message]) -> Iterator[None]:
        with super().training_context(drawn), _TiltingPriors(self, drawn):
            yield

    def loss(self, model: Callable[..., Any], guide: Any, *args: Any, **kwargs: Any) -> Tensor:
        """The training loss, for stock Pyro: `SVI(model, guide, optimizer, guide.loss)`."""
        drawn = pyro.poutine.trace(guide).get_trace(*args, **kwargs)
        with pyro.poutine.trace() as scored, pyro.poutine.replay(trace=drawn):
            _TiltingPriors(self, drawn.nodes)(model)(*args, **kwargs)
        return drawn.log_prob_sum() - scored.trace.log_prob_sum()

    def _precision(self, name: str) -> Tensor:
        """Of the guide times the priors that stay fixed."""
        own = (-2 * getattr(self, key("log_scale", name))).exp()
        return own + getattr(self, key("precision", name))

    def _tilted(self, name: str, known: dict[str, Tensor]) -> tuple[Tensor, Tensor | None]:
        """The site's scale, and the stabilising prior's precision."""
        if name not in self.tilted:
            return super().scale(name), None
        if self.rule is None:
            return self._precision(name).rsqrt(), None
        layer = self.layers[name]
        if layer.weight not in known:
            loc = self.loc(layer.weight)
            variance = layer.by_unit(1 / self._precision(layer.weight))
            fan_in = loc.numel() / variance.numel() / layer.stride
            known[layer.weight] = fan_in * RULES[self.rule](layer, loc, variance, self.depth)
        pull, shape = known[layer.weight], self.loc(name).shape
        pull = layer.to_weights(pull, shape) if name == layer.weight else pull.reshape(shape)
        return (self._precision(name) + pull).rsqrt(), pull


class _TiltingPriors(pyro.poutine.messenger.Messenger):
    """Puts the tilting prior in the place of the model's, or multiplies the two."""

    def __init__(self, guide: Tilted, drawn: Mapping[str, Message]) -> None:
        super().__init__()
        self.guide, self.drawn = guide, drawn

    def _pyro_sample(self, msg: Message) -> None:
        guide, name = self.guide, msg["name"]
        if name not in guide.tilted or (guide.rule is None and guide.fixed is None):
            return
        loc, own = guide.loc(name), unwrap(msg["fn"])[0]
        if guide.combined and not isinstance(own, torch.distributions.Normal):
            return  # Only normal priors multiply in closed form.
        if guide.fixed is None:
            centre, precision = loc, self.drawn[name]["infer"]["tilt"]
        else:
            centre, precision = loc.new_full((), guide.fixed[0]), guide.fixed[1] ** -2
        if guide.combined:
            total = precision + own.scale**-2
            centre, precision = (precision * centre + own.loc / own.scale**2) / total, total
        elif guide.fixed is None:
            precision = precision + _FLAT
        prior = dist.Normal(centre, precision**-0.5).expand(msg["fn"].shape())
        msg["fn"] = prior.to_event(msg["fn"].event_dim)
