"""A guide of your own: independent noise, plus a few directions along which all weights move.

The covariance is `diag(scale²) + F Fᵀ`, with `rank` columns in F (Ong, Nott and Smith, 2018). It
correlates layers at `rank + 2` parameters a weight. Run it with `python guides/low_rank.py`.
"""

import pyro.distributions as dist
import torch
from torch import nn

import pyro_bnn as bnn


class LowRank(bnn.guides.Guide):
    particles = 4

    def __init__(self, model, *, rank=4, init_scale=0.05):
        super().__init__(model)
        self.rank, self.init_scale = rank, init_scale

    def setup(self, description):
        starts = {name: self.unconstrain(name, site.start) for name, site in self.sites.items()}
        self.shapes = {name: start.shape for name, start in starts.items()}
        loc = torch.cat([start.flatten() for start in starts.values()])
        self.loc = nn.Parameter(loc)
        self.log_scale = nn.Parameter(torch.full_like(loc, self.init_scale).log())
        # F in units of the scale. Zero would be a stationary point of the loss.
        self.factor = nn.Parameter(0.1 * loc.new_empty(len(loc), self.rank).normal_())

    def draw(self, *args, **kwargs):
        scale = self.log_scale.exp()
        normal = dist.LowRankMultivariateNormal(self.loc, scale[:, None] * self.factor, scale**2)
        flat = self.sample_auxiliary("flat", normal)
        parts = flat.split([shape.numel() for shape in self.shapes.values()], -1)
        return {
            name: self.emit(name, part.reshape(flat.shape[:-1] + shape))
            for (name, shape), part in zip(self.shapes.items(), parts, strict=True)
        }

    def start_at(self, values):
        parts = [self.unconstrain(name, values[name]).flatten() for name in self.sites]
        with torch.no_grad():
            self.loc.copy_(torch.cat(parts))


if __name__ == "__main__":
    x = torch.randn(50, 1) + 0.3 * torch.randn(50, 6)  # Columns that are nearly the same.
    y = x.sum(1) + 0.5 * torch.randn(50)
    model = bnn.BNN(nn.Linear(6, 1), bnn.likelihoods.Gaussian())
    for guide in (bnn.guides.MeanField(model), LowRank(model, rank=5)):
        fit = bnn.svi(model, guide, x, y, seed=0)
        print(f"{type(guide).__name__}: free energy {fit.free_energy(seed=0)}")
