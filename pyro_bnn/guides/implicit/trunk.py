"""The part of the generator that all layers share.

The linearised entropy counts a region once for each time that the generator covers it, so a free
network learns to fold: on a normal posterior in 30 dimensions that cost 150 nats. Each block here
is the gradient of a convex function, and cannot fold.
"""

import torch
from torch import Tensor, nn

# A step of a bias moves mass between modes. That gradient is very noisy, and a mode that loses its
# mass never gets it back, so the biases move slowly. Saved files rest on this number.
_BIAS_GAIN = 0.05
# The first block's units start centred, to part modes evenly; the second's start apart, to bend.
_BIAS_SPREADS = (0.025, 1.0)


class _Block(nn.Module):
    """`z + Σ c w tanh(s (w·z + b))`, with c and s positive. A steep unit parts two modes."""

    def __init__(self, latent: int, width: int, bias_spread: float) -> None:
        super().__init__()
        self.directions = nn.Parameter(torch.randn(latent, width))
        self.bias = nn.Parameter(torch.randn(width) * (bias_spread / _BIAS_GAIN))
        self.log_steepness = nn.Parameter(torch.zeros(width))
        self.log_height = nn.Parameter(torch.full((width,), 2 / width).log())

    def forward(self, z: Tensor, tangents: Tensor | None) -> tuple[Tensor, Tensor | None]:
        directions = nn.functional.normalize(self.directions.to(z), dim=0)
        steepness, height = self.log_steepness.exp().to(z), self.log_height.exp().to(z)
        units = ((z @ directions + _BIAS_GAIN * self.bias.to(z)) * steepness).tanh()
        if tangents is not None:
            slopes = (height * steepness * (1 - units.square()))[..., None, :]
            tangents = tangents + (tangents @ directions * slopes) @ directions.T
        return z + (height * units) @ directions.T, tangents


class Trunk(nn.Module):
    """From the noise to as many features."""

    def __init__(self, latent: int, width: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(_Block(latent, width, spread) for spread in _BIAS_SPREADS)

    def forward(self, z: Tensor, tangents: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """The features, and the Jacobian's product with each row of `tangents`, in `z`'s type."""
        for block in self.blocks:
            z, tangents = block(z, tangents)
        return z, tangents

    def with_jacobian(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """The features, and their derivatives with a row for each coordinate of `z`."""
        features, jacobian = self(z, torch.eye(z.shape[-1], dtype=z.dtype, device=z.device))
        return features, jacobian
