"""What a sweep fits, and with which options."""

import inspect
from collections.abc import Callable
from typing import Any

from ...inference.nuts import nuts
from ...inference.planning import plan_fit
from ...runtime import require_count

EXACT = ("nuts", "annealing")


class Method:
    """A guide's factory `model -> guide` with options of `svi`, or an exact method with `nuts`'s.

    `"nuts"` gives the posterior's generalisation error. `"annealing"` gives the true free energy,
    and takes only its step sizes from a short run of NUTS; its own option is `temperatures`.
    """

    def __init__(self, fit: Callable[[Any], Any] | str, **options: Any) -> None:
        is_guide = hasattr(fit, "named_parameters") and not isinstance(fit, type)
        if is_guide or not (callable(fit) or fit in EXACT):
            raise TypeError(
                "a method is 'nuts', 'annealing', or a function from a model to a new guide, such "
                f"as guides.MeanField, not {type(fit).__name__ if is_guide else repr(fit)}"
            )
        parameters = inspect.signature(nuts if fit in EXACT else plan_fit).parameters.values()
        allowed = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY]
        allowed = [name for name in allowed if name not in ("seed", "progress")]
        allowed += ["temperatures"] * (fit == "annealing")
        for name in options:
            if name not in allowed:
                raise TypeError(f"this method has no option {name!r}; it takes {allowed}")
        self.temperatures = options.pop("temperatures", None)
        if self.temperatures is not None:
            require_count("temperatures", self.temperatures)
        self.fit, self.options = fit, options
