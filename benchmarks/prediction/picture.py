"""The sensitivity map in the docs.

python -m benchmarks.prediction.picture docs/images/sensitivity.png
"""

import sys

import torch

import pyro_bnn as bnn

from .. import fashion
from . import networks

if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    x, y = (part[:5000] for part in fashion.load("train"))
    net = networks.train(networks.cnn(), x, y, steps=500, batch_size=64, lr=3e-3)
    fit = bnn.laplace(bnn.BNN(net, bnn.likelihoods.Categorical()), x, y, subset="last_layer")
    fit.sensitivity(fashion.load("t10k")[0][:6], seed=0).plot().savefig(sys.argv[1], dpi=80)
