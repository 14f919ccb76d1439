"""Cut a model in two: a network whose outputs are taken as Gaussian, and the likelihood after it.

The outputs are the likelihood's real-valued parameters, such as a mean or logits. For one that is
constrained, such as a scale or a rate, they are whatever goes into its link function.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, distributions
from torch.distributions import Distribution, constraints

from ...distributions.tools import is_real
from ...model.sites import Message, is_deterministic
from ..outputs import MANY_CLASSES, distribution_of, mean_and_variance
from ..single_pass.context import Context
from ..single_pass.interpreter import propagate
from ..single_pass.moments import Moments, Value, mean_of
from ..single_pass.regions import Regions
from ..single_pass.rules.elementwise import is_elementwise
from ..single_pass.rules.moves import MOVES
from ..tracing.graph import Graph, Node, ancestors, leaves
from . import probit


def read_site(msg: Message, observed: bool) -> dict[str, Any]:
    """What a `Head` is made from. Call it while the model is recorded."""
    if not observed:
        return {"msg": msg, "element": None, "moments": [msg["value"] * 1.0, None]}
    element = distribution_of(msg)
    return {"msg": msg, "element": element, "moments": list(mean_and_variance(msg))}


class Head:
    """One site, as a function of the Gaussian `roots` and of the certain values `fixed`."""

    def __init__(self, read: dict[str, Any]) -> None:
        msg, element = read["msg"], read["element"]
        self.shape: torch.Size = msg["value"].shape
        self.binary = isinstance(element, distributions.Bernoulli)
        self.is_classes = self.binary or isinstance(element, MANY_CLASSES)
        self.roots = roots_of(msg)
        self.logits = _index(self.roots, _logits_of(element) if self.is_classes else None)
        """Which root holds the logits."""
        self.loc = None
        """Which root is a Gaussian likelihood's mean, or a deterministic site itself."""
        if element is None:
            self.loc = _index(self.roots, msg["value"])
        elif isinstance(element, distributions.Normal):
            loc, scale = vars(element)["loc"], vars(element)["scale"]
            alone = loc not in ancestors([scale], set(self.roots) - {loc})
            self.loc = _index(self.roots, loc) if alone else None
        wanted = leaves([msg, read["moments"]], Node)
        inner = ancestors(wanted, set(self.roots), lambda n: n.operands * n.is_uncertain)
        self.fixed = [node for node in inner if not node.is_uncertain]
        self._message = Graph([*self.roots, *self.fixed], msg)
        self._moments = Graph([*self.roots, *self.fixed], read["moments"])

    def message(self, roots: Sequence[Tensor], fixed: Sequence[Tensor]) -> Message:
        return self._message(*roots, *fixed)

    def summary(self, roots: Sequence[Moments], fixed: Sequence[Tensor]) -> dict[str, Tensor]:
        """The predictive moments, without any draws."""
        if self.logits is not None:
            logits = probit.logits(roots[self.logits], self.binary)
            return {"mean": logits.sigmoid() if self.binary else logits.softmax(-1)}
        mean, noise = propagate(self._moments, [*roots, *fixed], Context())
        centre = mean_of(mean)
        return {
            "mean": centre,
            "epistemic": mean.variance if isinstance(mean, Moments) else torch.zeros_like(centre),
            "variance": torch.zeros_like(centre) if noise is None else mean_of(noise),
        }


def as_root(value: Value) -> Moments:
    """Without what only a pass needs."""
    if isinstance(value, Tensor):
        return Moments(value, torch.zeros_like(value))
    units = None if value.covariance is None else value.units
    return Moments(value.mean, value.variance, units, value.covariance)


def roots_of(msg: Message) -> list[Node]:
    if is_deterministic(msg):
        found = [msg["value"]]
    else:
        found = []
        for distribution, name, node in _parameters(msg["fn"]):
            found += _roots_of_parameter(distribution, name, node) if node.is_uncertain else []
    unique = [node for node in dict.fromkeys(found) if node.is_uncertain]
    # A distribution may keep one parameter in two forms, or broadcast beside its own shape.
    return [node for node in unique if not (node.name == "expand" and node.args[0] in unique)]


def _parameters(structure: Any) -> Iterator[tuple[Any, str, Node]]:
    for name, value in vars(structure).items():
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, Node) and name != "_param":
                yield structure, name, item
            elif isinstance(item, Distribution | distributions.Transform):
                yield from _parameters(item)


def _roots_of_parameter(distribution: Any, name: str, node: Node) -> list[Node]:
    if isinstance(distribution, distributions.Categorical | distributions.Bernoulli):
        logits = _logits_of(distribution)
        if logits is not None:
            return [logits]
    declared = getattr(type(distribution), "arg_constraints", {})
    declared = declared if isinstance(declared, dict) else {}
    if is_real(declared.get(name, constraints.real)):
        return [node]
    return _before_link(node, Regions(ancestors([node]), ())) or [node]


def _before_link(node: Node, regions: Regions) -> list[Node]:
    """The inputs of the last nonlinear functions before `node`, if no layer comes between."""
    region = regions.ending_at(node)
    if region is not None and not region.is_affine:
        further = _before_link(region.source, regions) if region.source.name in MOVES else []
        return further or [region.source]
    if node.name == "_softmax":
        return [node.args[0]]
    if not (is_elementwise(node) or node.name in (*MOVES, "mean", "sum")):
        return []
    found = {each: _before_link(each, regions) for each in node.operands if each.is_uncertain}
    return [r for each in found for r in found[each] or [each]] if any(found.values()) else []


def _logits_of(distribution: Any) -> Node | None:
    """The logits before they are normalised, if the class probabilities come from any."""
    own = vars(getattr(distribution, "_categorical", distribution))
    binary, node = isinstance(distribution, distributions.Bernoulli), own["_param"]
    if node is not own.get("logits"):
        node = _unnormalised(node, "div", "sum")
        if not (node.name == "sigmoid" if binary else _is_over_classes(node, "_softmax")):
            return None
        node = node.args[0]
    if binary:
        return node
    node = _unnormalised(node, "sub", "logsumexp")
    return node.args[0] if _is_over_classes(node, "_log_softmax") else node


def _unnormalised(node: Node, operation: str, statistic: str) -> Node:
    if node.name == operation and isinstance(node.args[1], Node):
        whole, total = node.args[:2]
        if total.name == statistic and total.args[0] is whole:
            return whole
    return node


def _is_over_classes(node: Node, name: str) -> bool:
    return node.name == name and node.args[1] in (-1, len(node.shape) - 1)


def _index(nodes: list[Node], node: Node | None) -> int | None:
    return nodes.index(node) if node in nodes else None
