"""How a posterior was fitted, and whether to trust it."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Diagnostics:
    """How a posterior was fitted, and whether to trust it."""

    method: str
    """One of "svi", "nuts", "laplace", "prior", "guide", "draws", "moments" or "ensemble"."""
    seconds: float | None = None
    """The fit's wall-clock time, compilation included."""
    engine: str | None = None
    """`"compiled"` or `"eager"`."""
    engine_reason: str | None = None
    """Why the fit was not compiled."""
    steps: int | None = None
    """Of SVI, or of each chain with its warm-up."""
    converged: bool | None = None
    """None where nothing judged it, as with a fixed number of SVI steps."""
    problems: tuple[str, ...] = ()
    """Why it has not converged."""
    r_hat: Mapping[str, float] = field(default_factory=dict)
    """NUTS: the worst R-hat of the log likelihood, the predictions, scales and named sites."""
    ess: Mapping[str, float] = field(default_factory=dict)
    """NUTS: the smallest bulk effective sample size of the same."""
    divergences: int | None = None
    """NUTS: how many draws diverged."""

    @property
    def verdict(self) -> str:
        """One line for a person."""
        if self.converged is None:
            return "convergence not judged"
        if not self.converged:
            return "NOT CONVERGED: " + "; ".join(self.problems)
        if not self.r_hat:
            return "converged"
        return (
            f"converged: R-hat at most {max(self.r_hat.values()):.3f}, effective sample size at "
            f"least {min(self.ess.values()):.0f}, {self.divergences} divergences"
        )
