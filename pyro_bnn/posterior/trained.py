"""Set a `Dropout` guide to a network that is already trained, leaving its weights as they are."""

from collections.abc import Iterator
from contextlib import suppress

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import biject_to

from ..distributions.tools import is_positive
from ..guides import Dropout
from ..guides.dropout.model import Dropped, independent_rows, sample_key
from ..model.blockwise import block_terms
from ..model.bnn import BNN
from ..model.data import Data, as_called
from ..model.dataset import Dataset
from ..model.describing import describe
from ..model.description import Description
from ..model.parameters import Parameters
from ..model.sites import Sites, run
from ..runtime import derive_seed, isolated

_MAX_STEPS = 200
_TOLERANCE = 5e-3
_MIN_ROWS = 1000
"""Few rows are passed over several times, so that the masks' noise averages out."""


def adopt_weights(guide: Dropout, dataset: Dataset | None, parameters: Parameters) -> None:
    """Sites that the network has no value for, such as a noise scale, go to their mode."""
    assert isinstance(guide.model, Dropped)
    lifted, given = guide.model.lifted, dict(guide.init_loc)
    description = describe_without_data(lifted, given) if dataset is None else dataset.description
    guide.prepare(description, training=False)
    known = {*given, *(lifted.weight_names if lifted else ())}
    unknown = [name for name in guide.points if name not in known]
    for name in unknown:
        if lifted is None and not is_positive(guide.sites[name].support):
            raise ValueError(
                f"the site {name!r} has no trained value: pass it in Dropout's init_loc=, or fit "
                "the guide with svi"
            )
    if unknown:
        _to_mode(guide, unknown, dataset or Dataset(description, description.sample), parameters)


def describe_without_data(lifted: BNN | None, given: dict[str, Tensor]) -> Description:
    """The sites that are known without a run of the model."""
    like = next(iter(given.values()), torch.zeros(()))
    own = list(given)
    if lifted is not None:
        like = torch.zeros((), dtype=lifted.dtype, device=lifted.device)
        # A likelihood that this output does not suit is refused by the first prediction instead.
        with isolated(0), Sites() as sites, suppress(Exception):
            lifted.likelihood.distribution(like.new_zeros(2, 2))
        own = [name for name, msg in sites.messages.items() if not msg["is_observed"]]
        if missing := [name for name in own if name not in given]:
            raise ValueError(
                f"the network does not hold the likelihood's site {missing[0]!r}. Pass data=(x, y) "
                "to estimate it, or fix its value, as in Gaussian(scale=0.1)"
            )

    def stand_in() -> None:
        sample_key(like)
        if lifted is not None:
            lifted.draw_weights()
        for name in own:
            pyro.sample(name, dist.Normal(given[name].to(like), 1.0).to_event())

    with isolated(0):
        return describe(stand_in, as_called((), {}))


def _to_mode(guide: Dropout, names: list[str], dataset: Dataset, parameters: Parameters) -> None:
    """Minimise the guide's own loss over these sites alone, under fixed masks."""
    description = dataset.description
    free = [guide.loc(name).detach().clone().requires_grad_() for name in names]
    fixed = {name: guide.loc(name).detach() for name in guide.points}
    passes = min(-(-_MIN_ROWS // description.rows.count), 10) if description.scored_axes else 1

    def gradients() -> Iterator[tuple[Tensor, ...]]:
        for repeat in range(passes):
            for index, block in enumerate(dataset.blocks(whole=description.obstacle is not None)):
                seed = derive_seed(0, repeat, index)
                with parameters.running(seed), independent_rows(), torch.enable_grad():
                    loss = -log_joint(block, index)
                    gradient = torch.autograd.grad(loss, free, materialize_grads=True)
                if not loss.isfinite():
                    faults = "".join(f"; {fault}" for fault in block.faults())
                    raise ValueError(f"the site {names[-1]!r} could not be estimated{faults}")
                yield gradient

    def log_joint(block: Data, index: int) -> Tensor:
        points = fixed | dict(zip(names, free, strict=True))
        values = {name: biject_to(guide.sites[name].support)(v) for name, v in points.items()}
        terms = block_terms(description, run(dataset.model, block, values), index)
        return sum(terms[1:], terms[0])

    # Steps follow the gradient's sign alone (Rprop): a scale may be off by orders of magnitude.
    steps, last = ([torch.full_like(value, start) for value in free] for start in (0.5, 0.0))
    for _ in range(_MAX_STEPS):
        found = [torch.stack(parts).sum(0).sign() for parts in zip(*gradients(), strict=True)]
        for value, step, before, sign in zip(free, steps, last, found, strict=True):
            turn = sign * before
            step.mul_(torch.where(turn > 0, 1.3, torch.where(turn < 0, 0.4, 1.0))).clamp_(max=3)
            value.detach().sub_(sign * step)
            before.copy_(torch.where(turn < 0, 0, sign))
        moves = [float((step * sign).abs().max()) for step, sign in zip(steps, found, strict=True)]
        if max(moves) < _TOLERANCE:
            break
    else:
        raise ValueError(
            f"the site {names[moves.index(max(moves))]!r} has no mode within reach; give its value "
            "in Dropout's init_loc="
        )
    with torch.no_grad():
        for name, value in zip(names, free, strict=True):
            guide.loc(name).copy_(value)
