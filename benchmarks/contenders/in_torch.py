"""A plain network, and bayesian-torch, under fused Adam."""

import torch
from torch.nn.functional import cross_entropy

from . import work


def _step_seconds(net, penalty):
    optimizer, batches = torch.optim.Adam(net.parameters(), fused=True), work.image_batches()

    def step():
        x, y = next(batches)
        optimizer.zero_grad()
        penalty(cross_entropy(net(x), y)).backward()
        optimizer.step()

    return work.step_seconds(work.repeated(step), 200)


def plain_step():
    return _step_seconds(work.mlp(), lambda loss: loss)


def bayesian_torch_step(layer):
    from bayesian_torch import layers

    def linear(inputs, outputs):
        made = getattr(layers, layer)(inputs, outputs)
        made.dnn_to_bnn_flag = True  # As its converter sets it: the KL is computed once, apart.
        return made

    net = work.mlp(linear)
    return _step_seconds(net, lambda loss: loss + sum(m.kl_loss() for m in net[::2]) / work.IMAGES)
