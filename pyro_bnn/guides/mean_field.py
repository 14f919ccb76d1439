"""Independent normal weights."""

from typing import Any

from torch import Tensor

from .factorised import Factorised


class MeanField(Factorised):
    """An independent normal distribution for each unconstrained latent value.

    This is Bayes by Backprop (Blundell et al., 2015). It cannot express correlations, so it is
    narrower than the posterior wherever weights trade off against each other.

    Args:
        model: The model to fit.
        init_scale: Each weight's standard deviation at the start. By default it is a twentieth of
            the size of the tensor's starting values, and at most 0.05.
        init_loc: Starting means, as a dict by site or as a module whose `named_parameters()` are
            the sites. By default a `BNN` starts at its network's weights, trained or not, and
            other sites near the middle of their prior.
        local_reparameterisation: Whether training draws a linear layer's outputs, row by row, in
            place of its weights (Kingma et al., 2015), which lowers the gradient's variance. It is
            used only on weights for which it is valid; by default, on those of them with at least
            32 inputs.
    """

    def draw(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        return {n: self.draw_normal(n, self.loc(n), self.scale(n)) for n in self.sites}
