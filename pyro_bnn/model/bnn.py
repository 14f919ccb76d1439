"""Lift an `nn.Module` to a Pyro model."""

import copy
import difflib
import inspect
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn

from .likelihoods import Likelihood
from .priors import Fixed, Normal, Prior, Weight
from .snapshot import snapshot

_STAND_IN: ContextVar[tuple["BNN", nn.Module] | None] = ContextVar("stand_in", default=None)


class BNN:
    """A Pyro model `model(x, y=None)`: a network with a prior on its weights, under a likelihood.

    Each trainable tensor is a site under its `named_parameters()` name, and a shared tensor is one
    site. Frozen tensors and buffers are constants. The model is a copy of `net` in eval mode, so
    move the network to its device and type first.

    `prior` is a prior, a Pyro distribution, or a dict from names and glob patterns to those. A name
    beats a pattern, a longer pattern beats a shorter one, and the rest get `priors.Normal()`.
    """

    def __init__(self, net: nn.Module, likelihood: Likelihood, *, prior: Any = None) -> None:
        if not isinstance(net, nn.Module):
            raise TypeError(f"net must be a torch.nn.Module, not {type(net).__name__}")
        if not isinstance(likelihood, Likelihood):
            raise TypeError(
                f"likelihood must be an instance such as likelihoods.Gaussian(), not {likelihood!r}"
            )
        if any(map(nn.parameter.is_lazy, net.parameters())):
            raise ValueError("the network has lazy layers; call it once before lifting it")
        self._net = snapshot(net)[0].eval()
        self._likelihood = copy.copy(likelihood)
        self._weights = {n: p.detach() for n, p in self._net.named_parameters() if p.requires_grad}
        if not self._weights:
            raise ValueError("the network has no trainable tensor, so nothing would be uncertain")
        self._priors = _assign_priors(self._net, prior)
        self._fan_ins = {name: _fan_in(self._net, name) for name in self._weights}
        self._net.requires_grad_(False)
        self._recurrent_dropout: dict[str, float] = {}
        for name, layer in self._net.named_modules():
            if isinstance(layer, nn.RNNBase):  # cuDNN differentiates these only in training mode.
                self._recurrent_dropout[name] = layer.dropout
                layer.training, layer.dropout = True, 0.0

    @property
    def dtype(self) -> torch.dtype:
        """That of the weights. Arrays of floats are cast to it."""
        return next(iter(self._weights.values())).dtype

    @property
    def device(self) -> torch.device:
        """That of the weights."""
        return next(iter(self._weights.values())).device

    @property
    def likelihood(self) -> Likelihood:
        """A copy of the likelihood that the model was made with."""
        return copy.copy(self._likelihood)

    @property
    def weight_names(self) -> list[str]:
        """The sites that are tensors of the network."""
        return list(self._weights)

    @property
    def takes_floats(self) -> bool:
        """Whether the first layer is known to need floats, so that integers are no indices."""
        first = self._net
        while isinstance(first, nn.Sequential):
            first = first[0]
        return type(first) in (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)

    def __call__(self, x: Any, y: Tensor | None = None) -> Tensor:
        """Draw the weights and observe `y`. A tuple or dict `x` holds the network's arguments."""
        return self._likelihood(self.output(self.draw_weights(), x), y)

    def output(self, weights: dict[str, Tensor], x: Any) -> Any:
        """What the network returns for `x` at these weights."""
        owner, net = _STAND_IN.get() or (self, self._net)
        net = net if owner is self else self._net
        return torch.func.functional_call(net, weights, *_as_arguments(x))

    def draw_weights(self) -> dict[str, Tensor]:
        """The part of the model that needs no data: the weights, and any sites of their priors."""
        layer_latents: dict[str, Tensor] = {}
        return {name: self._draw(name, layer_latents) for name in self._weights}

    def copy_network(self) -> nn.Module:
        """The network, sharing our weights, with its recurrent layers' own dropout."""
        (net,) = snapshot(self._net, sharing=self._net.parameters())
        for name, p in self._recurrent_dropout.items():
            net.get_submodule(name).dropout = p
        return net

    @contextmanager
    def using(self, net: nn.Module) -> Iterator[None]:
        """In this thread, run `net`, which comes from `copy_network`, in place of our own."""
        token = _STAND_IN.set((self, net))
        try:
            yield
        finally:
            _STAND_IN.reset(token)

    def __deepcopy__(self, memo: dict[int, Any]) -> "BNN":
        return self  # It never changes.

    def require_accepts(self, x: Any) -> None:
        """Refuse inputs that the network's `forward` cannot take."""
        args, kwargs = _as_arguments(x)
        signature = inspect.signature(self._net.forward)
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(
                f"x does not fit the network's forward{signature}: {error}. If x still holds the "
                "targets, pass the inputs alone"
            ) from None

    def _draw(self, name: str, layer_latents: dict[str, Tensor]) -> Tensor:
        own = self._weights[name]
        layer = name[: name.rfind(".") + 1]
        fan_in = self._fan_ins[name]
        scale = self._likelihood.prior_gain * fan_in**-0.5 if fan_in > 1 else 1.0
        weight = Weight(own, fan_in, scale, partial(_layer_latent, layer_latents, layer))
        prior = self._priors[name].distribution(weight)
        shape = own.shape[: own.dim() - len(prior.event_shape)]
        value = pyro.sample(
            name, dist.Independent(prior.expand(shape), len(shape)), infer={"start": own}
        )
        if value.shape != own.shape:
            raise ValueError(
                f"the site {name!r} got shape {tuple(value.shape)} for a tensor of shape "
                f"{tuple(own.shape)}. A BNN takes one draw at a time: turn off Pyro's "
                "vectorize_particles or parallel"
            )
        return value


def copy_to(model: BNN, device: torch.device) -> BNN:
    """The same model, with its network and priors on `device`."""
    moved = copy.copy(model)
    moved._net = snapshot(model._net)[0].to(device)
    moved._weights = {name: moved._net.get_parameter(name).detach() for name in model._weights}
    moved._priors = {
        name: Fixed(prior.given, moved._weights[name]) if isinstance(prior, Fixed) else prior
        for name, prior in model._priors.items()
    }
    return moved


def _as_arguments(x: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(x, Mapping):
        return (), dict(x)
    return (tuple(x) if isinstance(x, tuple | list) else (x,)), {}


def _layer_latent(drawn: dict[str, Tensor], layer: str, name: str, distribution: Any) -> Tensor:
    if layer + name not in drawn:
        drawn[layer + name] = pyro.sample(layer + name, distribution)
    return drawn[layer + name]


def _fan_in(net: nn.Module, name: str) -> int:
    layer, shape = net.get_submodule(name.rpartition(".")[0]), net.get_parameter(name).shape
    if len(shape) < 2 or isinstance(layer, nn.Embedding | nn.EmbeddingBag | nn.LayerNorm):
        return 1
    if getattr(layer, "transposed", False):
        return shape[0] // getattr(layer, "groups", 1) * math.prod(shape[2:])
    return math.prod(shape[1:])


def _assign_priors(net: nn.Module, prior: Any) -> dict[str, Prior]:
    table = prior if isinstance(prior, Mapping) else {"*": Normal() if prior is None else prior}
    tensors = dict(net.named_parameters(remove_duplicate=False))
    site_of = {id(tensor): name for name, tensor in net.named_parameters() if tensor.requires_grad}
    assigned: dict[str, Prior] = {name: Normal() for name in site_of.values()}
    for key in sorted(table, key=lambda key: (key in tensors, len(key))):
        matched = [t for name, t in tensors.items() if name == key or fnmatchcase(name, key)]
        sites = [site_of[id(tensor)] for tensor in matched if id(tensor) in site_of]
        if matched and not sites:
            raise ValueError(f"the prior's key {key!r} matches only frozen tensors")
        if not sites:
            nearest = difflib.get_close_matches(key, list(assigned), cutoff=0)
            raise ValueError(f"the prior's key {key!r} matches no tensor; nearest are {nearest}")
        assigned |= {site: _as_prior(table[key], site, tensors[site]) for site in sites}
    return assigned


def _as_prior(prior: Any, name: str, tensor: Tensor) -> Prior:
    if isinstance(prior, Prior):
        return prior
    if not isinstance(prior, torch.distributions.Distribution):
        raise TypeError(
            f"the prior of {name!r} must be an instance such as priors.Normal(), or a Pyro "
            f"distribution, not {prior!r}"
        )
    shape = prior.batch_shape + prior.event_shape
    pairs = zip(reversed(shape), reversed(tensor.shape), strict=False)
    if len(shape) > tensor.dim() or any(given not in (1, size) for given, size in pairs):
        raise ValueError(
            f"the prior of {name!r} has shape {tuple(shape)}, the tensor {tuple(tensor.shape)}"
        )
    return Fixed(prior, tensor)
