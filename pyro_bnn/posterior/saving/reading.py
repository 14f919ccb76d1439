"""From a record, and the model that the user brings, to a posterior."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from pyro.infer.autoguide import AutoGuide
from torch import Tensor
from torch.utils import _pytree as pytree

from ...guides import Dropout, Guide
from ...guides.dropout.model import Dropped
from ...model.data import Data, bind
from ...model.dataset import Dataset, Hidden, load_dataset, split_pair
from ...model.description import Description
from ...model.devices import data_on, device_of
from ...model.parameters import Parameters
from ...model.snapshot import snapshot
from ...objectives.elbo import run_guide
from ..base import Posterior
from ..diagnostics import Diagnostics
from ..ensemble import Ensemble
from ..estimate import Estimate
from ..gaussian.predictor import Method
from ..normal import holding
from ..outline import Outline, plain_columns
from ..prior import PriorPosterior
from ..trained import describe_without_data
from ..variational import GuidePosterior
from . import examples, gaussians, guides, probes
from .checks import require_same_behaviour, require_same_structure
from .learned import lending, restore, run_both
from .rows import require_same_rows
from .writing import KINDS, Record


def rebuild(
    record: Record,
    model: Any,
    guide: Any,
    data: Any,
    *,
    check: bool,
    device: torch.device | None = None,
) -> Posterior:
    if record["kind"] not in KINDS:
        raise ValueError(f"this release has no posterior {record['kind']!r}: upgrade pyro-bnn")
    if record["kind"] != "ensemble":
        return _Reader(record, model, guide, data, check, device).posterior()
    members, count = [], len(record["members"])
    given = {"model": model, "guide": guide, "data": data}
    shares = [by_member(name, value, count) for name, value in given.items()]
    for index, (member, *own) in enumerate(zip(record["members"], *shares, strict=True)):
        try:
            members.append(rebuild(member, *own, check=check))
        except ValueError as error:
            raise ValueError(f"member {index}: {error}") from error
    return Ensemble(members)


def by_member(name: str, value: Any, count: int) -> list[Any]:
    if isinstance(value, list) and len(value) != count:
        raise ValueError(f"{name} is a list of {len(value)}, but the ensemble has {count} members")
    return value if isinstance(value, list) else [value] * count


class _Reader:
    """Each step adds to `parameters` those that it is the first to meet."""

    def __init__(
        self,
        record: Record,
        model: Any,
        guide: Any,
        data: Any,
        check: bool,
        device: torch.device | None,
    ) -> None:
        if not callable(model):
            raise TypeError(f"the model must be a Pyro model or a BNN, not {type(model).__name__}")
        if isinstance(guide, type) or not (guide is None or callable(guide)):
            raise TypeError(f"guide must be an instance, made as for the fit, not {guide!r}")
        self.check, self.fit = check, record["fit"]
        self.pair = None if data is None else split_pair("data", data)
        model, guide = snapshot(model, guide)
        device = device or self._device(model, record)
        kept = {name: record[name] for name in ("history", "stats") if name in record}
        self.record = pytree.tree_map_only(Tensor, lambda t: t.to(device), record) | kept
        self.example = self.record["example"] and examples.decode(self.record["example"])
        self.guide: Any = self._guide(model, guide) if "guide" in record else None
        self.bare = self.guide.adapt(model) if isinstance(self.guide, Guide) else model
        self.model = holding(self.bare, self.record.get("held", {}))
        self.parameters = Parameters()
        self.guide_data: Data | None = None

    def posterior(self) -> Posterior:
        record = self.record
        with lending(record["learned"]):
            self._extend(lambda: require_same_structure(record["checks"], self.bare, self.example))
            dataset = None if self.pair is None else self._dataset(*self.pair)
            rows = dataset or self._stand_in()
            if self.guide is not None:
                self._set_up_guide(rows)
            exact = self.fit is not None and rows is not None
            run = partial(run_both, self.model, self.guide, rows)
            self.parameters = restore(
                record["learned"], self.parameters, self.guide, run, exact=exact
            )
        if self.check:
            spare = self.parameters.with_spare_buffers()
            require_same_behaviour(record["checks"], self.bare, self.example, spare)
            if (probe := self._guide_probe) is not None:
                probes.require_same_numbers(*probe, spare, "guide")
        posterior = self._of_its_kind(dataset, rows)
        posterior._chunk_size = record["draws_per_seed"]
        if dataset is None and self.fit is not None:
            posterior._outline = self._outline(rows)
        if (fitted := record["calibration"]) is not None:
            posterior._calibration = Method(fitted["method"], fitted["covariance"], fitted["scale"])
        for each in record["estimates"]:
            estimate = Estimate(each["value"], each["stderr"], each["is_bound"])
            posterior._estimates.known[each["name"], each["draws"], each["seed"]] = estimate
        return posterior

    def _device(self, model: Callable[..., Any], record: Record) -> torch.device:
        """A function may follow its data, or the default device."""
        given = (leaf for leaf in pytree.tree_leaves(self.pair) if isinstance(leaf, Tensor))
        device = next((tensor.device for tensor in given), torch.get_default_device())
        example = record["example"] and data_on(examples.decode(record["example"]), device)
        return device_of(model, example)

    def _guide(self, model: Callable[..., Any], given: Any) -> Any:
        saved = self.record["guide"]
        if saved["recipe"] is not None:
            return guides.make(saved["recipe"], model)
        if given is None:
            raise ValueError(
                f"the guide {saved['name']} is your own, or has a part that is, and a file holds "
                "no code: pass guide=, made as for the fit"
            )
        return given

    def _extend(self, run: Callable[[], Any]) -> None:
        self.parameters = self.parameters.extended(run, 0)

    def _dataset(self, x: Any, y: Any) -> Dataset:
        given = () if self.record["kind"] == "prior" else None
        dataset, self.parameters = load_dataset(self.model, x, y, self.parameters, 0, given=given)
        if self.fit is not None:
            if self.check:
                require_same_rows(self.fit["rows"], dataset)
            if not dataset.data.columns:  # The same rows, given as an array this time.
                columns = plain_columns(self.fit["columns"])
                dataset = replace(dataset, data=replace(dataset.data, columns=columns))
        return dataset

    def _stand_in(self) -> Dataset | None:
        if self.example is None:
            if self.fit is not None and self._needs_rows:
                raise ValueError(
                    "the model was fitted with arguments that a file cannot hold, so this needs "
                    "them again: pass data=(x, y)"
                )
            return None
        outputs = self.fit and self.fit["observed"]
        rows, self.parameters = load_dataset(
            self.model, self.example, None, self.parameters, 0, outputs=outputs
        )
        return rows if self.fit is None else rows.with_row_latents(self.fit["row_latents"])

    @property
    def _needs_rows(self) -> bool:
        record = self.record
        constrained = record.get("gaussian", {}).get("constrained")
        return bool(
            record["kind"] in ("guide", "prior") or constrained or record["learned"]["buffers"]
        )

    def _set_up_guide(self, rows: Dataset | None) -> None:
        guide = self.guide
        is_new = not guide.sites if isinstance(guide, Guide) else False
        is_new |= isinstance(guide, AutoGuide) and guide.prototype_trace is None
        if rows is None and is_new and not isinstance(guide, Dropout):
            raise ValueError(
                "the guide was saved without any rows to set it up on: pass data=(x, y)"
            )
        data = self.guide_data = bind(guide, None, None) if rows is None else rows.data

        def first_run() -> None:
            if isinstance(guide, Dropout):
                guide.prepare(self._for_dropout(guide, rows), training=False)
            elif isinstance(guide, Guide) and rows is not None:
                guide.prepare(rows.description)
            if (probe := self._guide_probe) is not None:
                probes.require_same_sites(*probe, "guide")
            reads_rows = isinstance(guide, Guide) and guide.needs_all_rows
            with torch.enable_grad():
                run_guide(guide, data if reads_rows or rows is None else rows.description.sample)

        self._extend(first_run)

    def _for_dropout(self, guide: Dropout, rows: Dataset | None) -> Description:
        """One that never met data holds its points as they are, whatever their support."""
        assert isinstance(guide.model, Dropped)
        points = self.record["guide"].get("points")
        if points is None and rows is not None:
            return rows.description
        return describe_without_data(guide.model.lifted, points)

    @property
    def _guide_probe(self) -> tuple[probes.Probe, Any, Data] | None:
        probe = self.record.get("guide", {}).get("probe")
        return probe and (probe, self.guide, self.example or bind(self.guide, None, None))

    def _of_its_kind(self, dataset: Dataset | None, rows: Dataset | None) -> Posterior:
        record, kind = self.record, self.record["kind"]
        facts = record["diagnostics"]
        diagnostics = Diagnostics(**facts | {"problems": tuple(facts["problems"])})
        common = self.parameters, dataset, diagnostics
        if kind == "prior":
            assert rows is not None
            return PriorPosterior(self.parameters, rows, stands_in=dataset is None)
        if kind == "guide":
            history = {name: v.numpy() for name, v in record["history"].items()} or None
            return GuidePosterior(
                self.model, self.guide, *common, history, guide_data=self.guide_data
            )
        if kind in ("draws", "nuts"):
            draws = dataset.description.conform(record["draws"]) if dataset else record["draws"]
            options = {"chains": record["chains"], "stats": record["stats"]}
            return KINDS[kind](self.model, draws, *common, **options)
        weights = gaussians.decode(record["gaussian"], None if rows is None else rows.description)
        names = "default_method", "prior_precision", "log_evidence"
        options = {name: record[name] for name in names if name in record}
        return KINDS[kind](self.model, weights, record["held"], *common, **options)

    def _outline(self, rows: Dataset | None) -> Outline:
        fit = self.fit
        return Outline(
            hidden=Hidden(tuple(fit["targets"]), fit["inputs"]),
            columns=plain_columns(fit["columns"]),
            outputs=fit["observed"],
            row_latents=fit["row_latents"],
            derived=tuple(fit["derived"]),
            example=rows,
            is_made_up=rows is not None and self.record["example"]["is_made_up"],
            summary=fit["rows"],
        )
