"""What each site is to Laplace's method: a chosen weight, a held one, or the noise's scale."""

import difflib
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from ...distributions.tools import is_positive, unwrap
from ...model.description import Description
from ...model.parameters import Parameters
from ...model.sites import Message, run
from ...posterior.single_pass.rules.layers import LAYERS
from ...posterior.tracing.graph import Graph, Node, ancestors, leaves


def scored_sites(description: Description) -> list[str]:
    """The observed sites, which all have to have rows if any has."""
    description.require_targets()
    description.require_continuous("laplace")
    description.require_densities()
    if description.row_latents:
        raise ValueError(f"laplace cannot fit this model: {description.obstacle}")
    separable = description.rows.entangled is None
    for name, site in description.of_kind("observed", "factor").items():
        if site.kind == "factor" or (separable and name not in description.scored_axes):
            raise ValueError(f"laplace needs a likelihood for each row, which {name!r} is not")
    return list(description.of_kind("observed"))


def trained_values(description: Description, at: Any) -> dict[str, Tensor]:
    """A network's own weights, and whatever is given."""
    if isinstance(at, nn.Module):
        at = {name: value for name, value in at.named_parameters() if value.requires_grad}
    if not isinstance(at, Mapping | None):
        raise TypeError(f"at must be a dict by site or a module, not {type(at).__name__}")
    latents = description.latents
    values = {name: site.start for name, site in latents.items() if site.start is not site.typical}
    description.require_sites(at or {})
    for name, given in (at or {}).items():
        site = description.sites[name]
        value = torch.as_tensor(given).detach().to(site.typical, copy=True)
        if name not in latents or value.shape != site.typical.shape:
            raise ValueError(
                f"at gives {name!r} the shape {tuple(value.shape)}, but it is a {site.kind} site "
                f"of shape {tuple(site.typical.shape)}"
            )
        if not (site.support.check(value).all() and value.isfinite().all()):
            raise ValueError(f"at gives {name!r} a value outside its support, {site.support}")
        values[name] = value
    return values


def choose(subset: Any, weights: list[str], graph: Graph, nodes: Mapping[str, Node]) -> list[str]:
    """The `weights` that `subset` names. `graph` leads from their `nodes` to the likelihood."""
    if subset == "all":
        return weights
    if subset == "last_layer":
        found = {node: _own_sites(node) for node in graph if node.name in LAYERS}
        layers = [node for node in found if any(nodes[name] in found[node] for name in weights)]
        earlier = set(ancestors(node.args[0] for node in layers))
        last = {site for node in layers if node not in earlier for site in found[node]}
        if not last:
            raise ValueError("the model has no linear or convolutional layer; name the subset")
        return [name for name in weights if nodes[name] in last]
    patterns = [subset] if isinstance(subset, str) else subset
    if not (isinstance(patterns, Sequence) and patterns and all(type(p) is str for p in patterns)):
        raise TypeError(f"subset must be 'all', 'last_layer', or names or patterns, not {subset!r}")
    chosen: set[str] = set()
    for pattern in patterns:
        matched = [n for n in weights if fnmatchcase(n, pattern) or fnmatchcase(n, pattern + ".*")]
        if not matched:
            nearest = difflib.get_close_matches(pattern, [*weights, "all", "last_layer"], cutoff=0)
            raise ValueError(f"subset {pattern!r} matches no weight; nearest are {nearest}")
        chosen.update(matched)
    return [name for name in weights if name in chosen]


def _own_sites(layer: Node) -> set[Node]:
    return set(ancestors(node for node in leaves(layer.args[1:3], Node) if not node.reads_data))


def messages_at(
    description: Description, parameters: Parameters, values: Mapping[str, Tensor]
) -> dict[str, Message]:
    with parameters.running(0), torch.no_grad():
        return run(description.model, description.sample, values)


def noise_site(
    description: Description, parameters: Parameters, values: Mapping[str, Tensor], free: list[str]
) -> str | None:
    """The free scalar, if any, whose only effect is to multiply a Gaussian likelihood's scale."""
    observed = description.of_kind("observed")
    if not all(issubclass(site.family, torch.distributions.Normal) for site in observed.values()):
        return None
    for name in free:
        if values[name].numel() != 1 or not is_positive(description.sites[name].support):
            continue
        once, twice = (
            messages_at(description, parameters, {**values, name: values[name] * factor})
            for factor in (1, 2)
        )
        pairs = [[unwrap(each[site]["fn"])[0] for each in (once, twice)] for site in observed]
        others = (site for site in description.latents if site != name)
        if all(
            torch.equal(a.loc, b.loc) and torch.allclose(2 * a.scale, b.scale) for a, b in pairs
        ) and all(_same_prior(once[site], twice[site]) for site in others):
            return name
    return None


def _same_prior(a: Message, b: Message) -> bool:
    return torch.equal(a["fn"].log_prob(a["value"]), b["fn"].log_prob(a["value"]))


def prior_moments(msg: Message, own_scale: bool) -> tuple[Tensor, Tensor]:
    """A weight's prior mean, and its standard deviation or else ones; both flat."""
    value = msg["value"]
    try:
        mean = msg["fn"].mean.nan_to_num(0, 0, 0)
        scale = msg["fn"].variance.sqrt() if own_scale else value.new_ones(())
    except NotImplementedError:
        mean, scale = value.new_zeros(()), value.new_full((), torch.nan if own_scale else 1)
    if not scale.isfinite().all():
        raise ValueError(
            f"the prior of {msg['name']!r} has no variance; give prior_precision a number or 'tune'"
        )
    return mean.to(value).expand(value.shape).flatten(), scale.to(value).expand(
        value.shape
    ).flatten()
