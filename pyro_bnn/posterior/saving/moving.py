"""A posterior on another device: its record, rebuilt around a model on that device."""

from typing import Any

import torch
from torch import nn

from ...guides import Guide
from ...guides.dropout.model import Dropped
from ...model.devices import data_on, model_on
from ...model.snapshot import snapshot
from ..base import Posterior
from ..ensemble import Ensemble
from ..normal import released
from .probes import Mismatch
from .reading import by_member, rebuild
from .standing_in import guide_of
from .writing import record_of


@torch.inference_mode(False)
def move(posterior: Posterior, device: torch.device, model: Any) -> Posterior:
    if isinstance(posterior, Ensemble):
        models = by_member("model", model, len(posterior.members))
        pairs = zip(posterior.members, models, strict=True)
        return Ensemble([move(member, device, own) for member, own in pairs])
    record, dataset, is_given = record_of(posterior), posterior._dataset, model is not None
    if not is_given:
        own = released(posterior._model)
        model = model_on(own.__wrapped__ if isinstance(own, Dropped) else own, device)
    guide = None
    if "guide" in record and record["guide"]["recipe"] is None:
        guide = _own_guide_on(guide_of(posterior), device, model)
    data = dataset and (
        dataset.loader if dataset.loader is not None else (data_on(dataset.data, device), None)
    )
    try:
        return rebuild(record, model, guide, data, check=is_given, device=device)
    except Mismatch as error:
        if not is_given:
            error.add_note(
                f"A function that fixes its device needs a twin for {device}, as model=."
            )
        raise


def _own_guide_on(guide: Any, device: torch.device, model: Any) -> Any:
    if isinstance(guide, nn.Module):
        guide = snapshot(guide)[0].to(device)
    if isinstance(guide, Guide):  # It is set up again, as its sites are on the old device.
        guide.sites, guide._model = {}, (model,)
    return guide
