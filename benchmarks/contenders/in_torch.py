"""A plain network, and bayesian-torch, under fused Adam."""

import torch
from torch.nn.functional import cross_entropy, mse_loss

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


def _converted(task, kind):
    from bayesian_torch.models.dnn_to_bnn import dnn_to_bnn

    net = task.network()
    prior = {"prior_mu": 0.0, "prior_sigma": 1.0, "type": kind, "moped_enable": False}
    dnn_to_bnn(net, prior | {"posterior_mu_init": 0.0, "posterior_rho_init": -4.0})
    return net.to(task.device)


def _kl(net):
    """Each layer's once: the library's own sum counts an LSTM's twice."""
    return sum(m.kl_loss() for m in net.modules() if hasattr(m, "kl_loss") and not [*m.children()])


def _misfit(task, output, y):
    return cross_entropy(output, y) if task.classes else mse_loss(output, y) / 2


def svi(task, guide, kind):
    net, batches = _converted(task, kind), task.batches()
    optimizer = torch.optim.Adam(net.parameters(), fused=True)

    def step():
        x, y = next(batches)
        optimizer.zero_grad()
        (_misfit(task, net(x), y) + _kl(net) / task.rows).backward()
        optimizer.step()

    return work.repeated(step)


def predict(task, kind):
    net, x = _converted(task, kind), task.data()[0]

    @torch.no_grad()
    def call():
        outputs = torch.stack([net(x) for _ in range(task.draws)])
        return torch.var_mean(outputs.softmax(-1) if task.classes else outputs, 0)

    return work.repeated(call)


def free_energy(task, kind):
    net, (x, y) = _converted(task, kind), task.data()

    @torch.no_grad()
    def call():
        misfit = sum(_misfit(task, net(x), y) for _ in range(task.draws))
        return float(misfit * task.rows / task.draws + _kl(net))

    return work.repeated(call)
