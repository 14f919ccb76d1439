"""The five models of the wide table, with their data. Every weight has a standard normal prior."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle

import torch
from torch import nn
from torch.nn import functional

from ..prediction import networks
from . import work

LENGTH, FEATURES, WIDTH, HEADS, BLOCKS = 16, 16, 32, 4, 2
LEAPFROG_DEPTH, LEAPFROG_SIZE = 4, 1e-4


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.LSTM(FEATURES, 64, batch_first=True), nn.Linear(64, 1)

    def forward(self, x):
        return self.head(self.cell(x)[0][:, -1])


class Block(nn.Module):
    """Of plain linear layers, which bayesian-torch can convert."""

    def __init__(self):
        super().__init__()
        self.mix, self.join = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        mixed = self.mix(functional.layer_norm(x, [WIDTH])).unflatten(-1, (3, HEADS, -1))
        attended = functional.scaled_dot_product_attention(*mixed.permute(2, 0, 3, 1, 4))
        x = x + self.join(attended.transpose(1, 2).flatten(2))
        return x + self.down(self.up(functional.layer_norm(x, [WIDTH])).relu())


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(FEATURES, WIDTH), nn.Linear(WIDTH, 10)
        self.blocks = nn.Sequential(*(Block() for _ in range(BLOCKS)))

    def forward(self, x):
        return self.head(self.blocks(self.embed(x)).mean(1))


def tiny():
    layers = nn.Linear(1, work.HIDDEN, bias=False), nn.Linear(work.HIDDEN, 1, bias=False)
    return nn.Sequential(layers[0], nn.Tanh(), layers[1])


@dataclass(frozen=True)
class Task:
    name: str
    build: Callable[[], nn.Module]
    row: tuple[int, ...]
    classes: int | None = None
    """Without any, the noise is standard normal."""
    rows: int = 256
    batch: int = 64
    """The rows of an SVI step, and all that NUTS is given."""
    draws: int = 32
    device: str = "cpu"
    dtype: torch.dtype = torch.float32

    def network(self):
        torch.manual_seed(0)
        return self.build().to(self.device, self.dtype)

    def data(self, rows=None):
        generator = torch.Generator().manual_seed(1)
        x = torch.randn(self.rows, *self.row, generator=generator)
        y = x.flatten(1)[:, :1].sin() + torch.randn(self.rows, 1, generator=generator)
        y = x.flatten(1)[:, : self.classes].argmax(1) if self.classes else y.to(self.dtype)
        return x[:rows].to(self.device, self.dtype), y[:rows].to(self.device)

    def batches(self):
        """Peers get theirs ready cut."""
        return cycle(zip(*(part.split(self.batch) for part in self.data()), strict=True))

    def for_nuts(self):
        """In float64, which our NUTS widens any model to."""
        return replace(self, dtype=torch.float64)

    def wait(self):
        if self.device != "cpu":
            torch.accelerator.synchronize()


TASKS = {
    task.name: task
    for task in (
        Task("tiny", tiny, (1,), rows=work.ROWS, batch=work.ROWS, draws=1000),
        Task("mlp", partial(networks.mlp, 100, 128, 128, 1), (100,)),
        Task("cnn", networks.cnn, (1, 28, 28), classes=10),
        Task("lstm", Recurrent, (LENGTH, FEATURES)),
        Task("transformer", Transformer, (LENGTH, FEATURES), classes=10),
    )
}


def make_guide(name, model, task):
    """One of our guides, and its particles. The default flow would outweigh a network 700-fold."""
    from pyro_bnn import guides

    if name == "flow" and task.name != "tiny":
        return guides.Flow(model, couplings=2, width=8), 2
    options = {"p": 0.05} if name == "dropout" else {}
    guide = getattr(guides, name.title().replace("-", ""))(model, **options)
    return guide, guide.particles
