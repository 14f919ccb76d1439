"""The networks, and their ordinary training."""

from itertools import pairwise
from pathlib import Path

import torch
from torch import nn

KEPT = Path("out/prediction")


def kept(name, make):
    """What `make` returns, from an earlier run if there was one. Delete the folder to rerun."""
    path = KEPT / f"{name}.pt"
    if not path.exists():
        KEPT.mkdir(parents=True, exist_ok=True)
        torch.save(make(), path)
    return torch.load(path)


def mlp(*widths, activation=nn.ReLU):
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


def cnn():
    return nn.Sequential(
        *(nn.Conv2d(1, 8, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 32, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(512, 128), nn.ReLU(), nn.Linear(128, 10)),
    )


def train(net, x, y, *, steps, batch_size=128, lr=1e-3, loss=nn.functional.cross_entropy):
    """Adam on a cosine schedule, with a little weight decay."""
    optimizer = torch.optim.Adam(net.parameters(), lr, weight_decay=1e-4)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        rows = torch.randint(len(x), (batch_size,))
        optimizer.zero_grad()
        loss(net(x[rows]), y[rows]).backward()
        optimizer.step()
        schedule.step()
    return net.eval()


def trained(name, net, x, y, **options):
    net.load_state_dict(kept(name, lambda: train(net, x, y, **options).state_dict()))
    return net.eval()


def relative_variances(net, spread):
    """A standard deviation of `spread` times each trainable tensor's root mean square."""
    tensors = ((name, value) for name, value in net.named_parameters() if value.requires_grad)
    return {name: spread**2 * value.detach().square().mean() for name, value in tensors}
