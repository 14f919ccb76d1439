from pathlib import Path

import jax
import numpy as np


def test_numpyros_networks_are_torchs(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    from benchmarks.contenders import jax_networks, tasks

    for name, task in tasks.TASKS.items():
        net, x = task.network().requires_grad_(False), task.data(3)[0]
        weights = {own: value.numpy() for own, value in net.named_parameters()}
        found = jax.jit(getattr(jax_networks, name))(weights, x.numpy())
        np.testing.assert_allclose(found, net(x), atol=1e-4, err_msg=name)
