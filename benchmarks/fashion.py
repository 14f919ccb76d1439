"""Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017), from Debian's `dataset-fashion-mnist`."""

import gzip
from pathlib import Path

import numpy as np
import torch

FOLDER = Path("/usr/share/datasets/fashion-mnist")
MEAN, SPREAD = 72.94, 90.02
"""Those of the training pixels."""


def load(part, folder=FOLDER):
    """Standardised images, shaped (n, 1, 28, 28), and labels. `part` is "train" or "t10k"."""

    def read(name, header):
        content = gzip.decompress((folder / f"{part}-{name}-ubyte.gz").read_bytes())
        return torch.tensor(np.frombuffer(content, np.uint8, offset=header))

    images = read("images-idx3", 16).reshape(-1, 1, 28, 28)
    return (images - MEAN) / SPREAD, read("labels-idx1", 8).long()
