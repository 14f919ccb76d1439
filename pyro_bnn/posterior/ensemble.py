"""The equal mixture of several posteriors."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NoReturn

import numpy as np
import pyro.distributions as dist
import torch
from torch import Tensor

from ..distributions.tools import unwrap
from ..model.dataset import Dataset, Hidden
from ..model.fingerprint import fingerprint
from ..runtime import derive_seed, require_count, resolve_seed
from .base import Posterior
from .diagnostics import Diagnostics
from .empirical import DrawsPosterior
from .evaluation import Evaluation, concatenate
from .mixing import common_description, mixed, no_single_model
from .prediction import Prediction
from .variational import GuidePosterior
from .vectorise import Tensors


def ensemble(posteriors: Iterable[Posterior]) -> "Ensemble":
    """The equal mixture of `posteriors`, which may be of any kind (Lakshminarayanan et al., 2017).

    Each member predicts with its own model, parameters and buffers, so members need only take the
    same inputs and observe the same sites.
    """
    if isinstance(posteriors, Mapping):
        posteriors = posteriors.values()
    if not isinstance(posteriors, Iterable):
        raise TypeError(f"ensemble takes a list of posteriors, not a {type(posteriors).__name__}")
    members = tuple(posteriors)
    if not members:
        raise ValueError("posteriors is empty: an ensemble needs at least one member")
    for index, member in enumerate(members):
        if not isinstance(member, Posterior):
            raise TypeError(f"member {index} is a {type(member).__name__}, not a Posterior")
        if member._calibration is not None:
            raise ValueError(
                f"member {index} is calibrated, but an ensemble mixes draws, which calibration "
                "does not scale; pass the posterior from before calibrate"
            )
    if len(members) > 1 and _all_one_point(members):
        warnings.warn(
            "ensemble: all members have the same weights, so it shows no uncertainty about them. "
            "Pyro's autoguides start from the seed, not from the network: give each fit its own",
            RuntimeWarning,
            stacklevel=2,
        )
    return Ensemble(members)


class Ensemble(Posterior):
    """An equal mixture. Its draws come member after member, and ArviZ sees each as a chain."""

    def __init__(self, members: Sequence[Posterior]) -> None:
        self._members = tuple(members)
        self.chains = len(members)
        datasets = {i: m._dataset for i, m in enumerate(members) if m._dataset is not None}
        if datasets:
            common_description({index: dataset.description for index, dataset in datasets.items()})
        shared = len(datasets) == len(members) and len({*map(fingerprint, datasets.values())}) == 1
        dataset = datasets[0] if shared else None
        super().__init__(no_single_model, members[0]._parameters, dataset, _diagnostics(members))

    @property
    def members(self) -> tuple[Posterior, ...]:
        """The posteriors that it mixes."""
        return self._members

    @property
    def params(self) -> dict[str, Tensor]:
        """Each member's, with its position in front: `"0.name"`."""
        return {
            f"{index}.{name}": value
            for index, member in enumerate(self.members)
            for name, value in member.params.items()
        }

    @property
    def dataset(self) -> Dataset:
        if self._dataset is None:
            raise ValueError(
                "this needs the rows that were fitted, and the members do not all hold the same: "
                "give each one the same data=(x, y)"
            )
        return self._dataset

    def __repr__(self) -> str:
        return f"Posterior(ensemble of {len(self.members)}, {self.diagnostics.verdict})"

    def sample(self, n: int, *, seed: int | None = None) -> dict[str, Tensor]:
        """`n` draws of the sites, which all members must have in one shape."""
        shares = self._shares(require_count("n", n), resolve_seed(seed))
        self._require_same_sites()
        parts = [member.sample(count, seed=own) for member, count, own in shares]
        # A member without data cannot compute the deterministic sites.
        names = [name for name in parts[0] if all(name in part for part in parts)]
        return concatenate({name: part[name] for name in names} for part in parts)

    def functions(
        self, n: int, *, site: str | None = None, seed: int | None = None
    ) -> list[Callable[[Any], Tensor]]:
        shares = self._shares(require_count("n", n), resolve_seed(seed))
        return [
            f for each, count, own in shares for f in each.functions(count, site=site, seed=own)
        ]

    def evaluation(self, *, draws: int | None, seed: int) -> Evaluation:
        _ = self.dataset
        shares = self._shares(self._count(draws), seed)
        return mixed([each.evaluation(draws=count, seed=own) for each, count, own in shares])

    def predict_fitted(self, site: str, *, draws: int | None, seed: int) -> Prediction:
        return super().predict_fitted(site, draws=self._even_count(draws), seed=seed)

    def free_energy_terms(self, **options: Any) -> NoReturn:
        raise ValueError(
            "an ensemble's density is not known, so it has no free energy; see its members"
        )

    def _gaussian(self) -> NoReturn:
        raise ValueError(
            "an ensemble mixes its members' draws, so it has no single pass, linearisation or "
            "calibration of its own; leave method= out, or apply this to each of its members"
        )

    def _chunks(self, count: int, seed: int) -> Iterator[Tensors]:
        self._require_same_sites()
        for member, share, own in self._shares(count, seed):
            yield from member._chunks(share, own)

    @property
    def _shapes(self) -> dict[str, torch.Size]:
        first, *others = (member._shapes for member in self.members)
        return {n: shape for n, shape in first.items() if all(o.get(n) == shape for o in others)}

    @property
    def _size(self) -> int:
        return max(member._size for member in self.members)

    @property
    def _hidden(self) -> Hidden:
        return max((member._hidden for member in self.members), key=lambda h: len(h.targets))

    def _require_every_latent(self) -> None:
        _ = self.dataset
        for member in self.members:
            member._require_every_latent()

    @cached_property
    def _default_draws(self) -> int:
        """Every stored draw equally often, one of each point, and a guide's usual number in all."""
        size = len(self.members)
        exact = [_exact_draws(member) for member in self.members]
        wanted = max(
            count or math.ceil(member._default_draws / size)
            for member, count in zip(self.members, exact, strict=True)
        )
        unit = math.lcm(*filter(None, exact))
        return _round_up(size * _round_up(wanted, unit if unit <= 1000 else 1), self.even_draws)

    @property
    def even_draws(self) -> int:
        """The fewest draws that weigh all members equally."""
        inner = (each.even_draws for each in self.members if isinstance(each, Ensemble))
        return len(self.members) * math.lcm(*inner)

    def _on_new_rows(
        self,
        model: Callable[..., Any],
        x: Any,
        y: Any,
        *,
        draws: int | None,
        seed: int,
        hidden: Hidden | None = None,
        progress: bool | None = False,
    ) -> Evaluation:
        shares = self._shares(self._even_count(draws), seed)
        return mixed(
            [
                member._on_new_rows(
                    # `predict` may have put a handler around the model, to condition it.
                    model.args[0](member._model) if isinstance(model, partial) else member._model,
                    x,
                    y,
                    draws=count,
                    seed=own,
                    hidden=None if hidden is None else member._hidden,
                    progress=progress if index == 0 else False,
                )
                for index, (member, count, own) in enumerate(shares)
            ]
        )

    def _even_count(self, draws: int | None) -> int:
        return _round_up(self._count(draws), self.even_draws)

    def _shares(self, count: int, seed: int) -> list[tuple[Posterior, int, int]]:
        """Each member that gets draws, with their number and seed. A remainder goes by lot."""
        each, rest = divmod(count, len(self.members))
        counts = each + (np.random.default_rng(seed).permutation(len(self.members)) < rest)
        return [
            (member, int(counts[index]), derive_seed(seed, 4, index))
            for index, member in enumerate(self.members)
            if counts[index]
        ]

    def _require_same_sites(self) -> None:
        shared = self._shapes
        for index, member in enumerate(self.members):
            if isinstance(member, Ensemble):
                member._require_same_sites()
            for name, shape in member._shapes.items():
                if name not in shared:
                    raise ValueError(
                        f"member {index} has the site {name!r} in shape {tuple(shape)} and another "
                        "does not, so their draws do not stack; draw from the ensemble's members"
                    )


def _exact_draws(member: Posterior) -> int | None:
    """How many draws give the member exactly, if any number does."""
    if member._row_latents:
        return None
    if isinstance(member, DrawsPosterior):
        return member._default_draws
    if isinstance(member, Ensemble):
        return member._default_draws if all(map(_exact_draws, member.members)) else None
    if not isinstance(member, GuidePosterior):
        return None
    drawn = (msg["fn"] for msg in member._sites.values() if not msg["is_observed"])
    if not all(isinstance(unwrap(fn)[0], dist.Delta) for fn in drawn):
        return None
    first, second = (next(member._chunks(1, seed)) for seed in range(2))
    return 1 if all(torch.equal(first[name], second[name]) for name in first) else None


def _all_one_point(members: Sequence[Posterior]) -> bool:
    if any(_exact_draws(member) != 1 for member in members):
        return False
    points = (next(member._chunks(1, 0)) | member.params for member in members)
    first = next(points)
    return all(
        point.keys() == first.keys()
        and all(torch.equal(v.to(first[n]), first[n]) for n, v in point.items())
        for point in points
    )


def _round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def _diagnostics(members: Sequence[Posterior]) -> Diagnostics:
    facts = [member.diagnostics for member in members]
    times, verdicts = [each.seconds for each in facts], {each.converged for each in facts}
    return Diagnostics(
        method="ensemble",
        seconds=None if None in times else sum(filter(None, times)),
        converged=False if False in verdicts else None if None in verdicts else True,
        problems=tuple(
            f"member {index}: {problem}"
            for index, each in enumerate(facts)
            for problem in each.problems
        ),
    )
