"""From a posterior to its record."""

import copy
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from pyro.poutine.guide import GuideMessenger

from ...guides import Dropout
from ...model.bnn import BNN
from ...model.data import Data
from ...model.snapshot import without_handlers
from ..base import Posterior
from ..empirical import DrawsPosterior
from ..ensemble import Ensemble
from ..exact import ExactPosterior
from ..moments import MomentsPosterior
from ..normal import GaussianPosterior, LaplacePosterior, released
from ..prior import PriorPosterior
from ..variational import GuidePosterior
from . import examples, gaussians
from .checks import make_checks
from .guides import is_ours, recipe_of
from .learned import learned_by, run_both
from .probes import make_probe
from .rows import summarise
from .standing_in import Example, choose_example, guide_of

Record = dict[str, Any]

KINDS: dict[str, Any] = {
    "draws": DrawsPosterior,
    "nuts": ExactPosterior,
    "guide": GuidePosterior,
    "moments": MomentsPosterior,
    "laplace": LaplacePosterior,
    "prior": PriorPosterior,
    "ensemble": Ensemble,
}
"""The names that a file knows the classes by."""


@torch.inference_mode(False)
def record_of(posterior: Posterior) -> Record:
    kind = next((name for name, each in KINDS.items() if type(posterior) is each), None)
    if kind is None:
        raise TypeError(f"a {type(posterior).__name__} cannot be saved; save its draws")
    if isinstance(posterior, Ensemble):
        return {"kind": kind, "members": list(map(record_of, posterior.members))}
    outline, guide = posterior._outline, guide_of(posterior)
    run = partial(run_both, posterior._model, guide, None if outline is None else outline.example)
    learned = learned_by(posterior._parameters, guide, run)
    posterior = copy.copy(posterior)
    posterior._parameters = posterior._parameters.with_spare_buffers()
    draw = {name: value[0] for name, value in next(posterior._chunks(1, 0)).items()}
    example = choose_example(posterior, draw)
    data = None if example is None else example.data
    held = posterior._held if isinstance(posterior, GaussianPosterior) else {}
    history, calibration = posterior._history or {}, posterior._calibration
    return {
        "kind": kind,
        **_own_fields(posterior, data),
        "learned": learned,
        "draws_per_seed": posterior._chunk_size,
        "diagnostics": asdict(posterior.diagnostics),
        "history": {name: torch.tensor(v, device="cpu") for name, v in history.items()},
        "estimates": [
            {"name": name, "draws": draws, "seed": seed, **estimate._asdict()}
            for (name, draws, seed), estimate in posterior._estimates.known.items()
        ],
        "calibration": calibration
        and {
            "method": calibration.name,
            "covariance": calibration.covariance,
            "scale": calibration.scale,
        },
        "fit": _fit(posterior, example),
        "example": example
        and {
            **examples.encode(example.data),
            "is_made_up": example.is_made_up,
            "warning": example.warning,
        },
        "checks": make_checks(released(posterior._model), data, posterior._parameters, draw | held),
    }


def _own_fields(posterior: Posterior, example: Data | None) -> Record:
    if isinstance(posterior, DrawsPosterior):
        return {"draws": posterior._draws, "stats": posterior._stats, "chains": posterior.chains}
    if isinstance(posterior, GaussianPosterior):
        fields: Record = {
            "gaussian": gaussians.encode(posterior._weights),
            "held": posterior._held,
            "default_method": posterior._default_method,
        }
        if isinstance(posterior, LaplacePosterior):
            fields["prior_precision"] = posterior.prior_precision
            fields["log_evidence"] = posterior.log_evidence
        return fields
    return {"guide": _guide(posterior, example)} if isinstance(posterior, GuidePosterior) else {}


def _guide(posterior: GuidePosterior, example: Data | None) -> Record:
    guide, probe = posterior._guide, None
    recipe = recipe_of(guide)
    # What a guide of Pyro's or the user's makes of its tensors may change without our knowing.
    is_foreign = not (is_ours(guide) or isinstance(guide, GuideMessenger))
    if is_foreign and (example is not None or posterior._outline is None):
        probe = make_probe(guide, example or posterior._guide_data, posterior._parameters, {})
    name = getattr(guide, "__name__", type(guide).__name__)
    fields: Record = {"name": name, "recipe": recipe, "probe": probe}
    if isinstance(guide, Dropout) and not (guide.example and guide.example.tensors):
        # It was set up without data, so nothing else would show these sites.
        lifted = without_handlers(guide.model)
        weights = lifted.weight_names if isinstance(lifted, BNN) else []
        fields["points"] = {n: guide.sites[n].typical for n in guide.points if n not in weights}
    return fields


def _fit(posterior: Posterior, example: Example | None) -> Record | None:
    outline, dataset = posterior._outline, posterior._dataset
    if outline is None:
        return None
    return {
        "targets": outline.hidden.targets,
        "inputs": outline.hidden.arity,
        "columns": outline.columns,
        "observed": outline.outputs,
        "row_latents": outline.row_latents,
        "derived": () if example is None else example.derived,
        "rows": outline.summary if dataset is None else summarise(dataset),
    }
