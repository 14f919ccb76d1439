"""Draw the two-weight model's posterior under NUTS and each guide, for the manual.

python -m benchmarks.contours docs/images/two_weight.png
"""

import argparse
import io
from functools import partial
from pathlib import Path

from PIL import Image

import pyro_bnn as bnn

GUIDES = {
    "mean-field": bnn.guides.MeanField,
    "flow, Gaussian base": partial(bnn.guides.Flow, base="gaussian"),
    "flow, generalized gamma base": partial(bnn.guides.Flow, base="generalized_gamma"),
    "collapsed": bnn.guides.Collapsed,
    "implicit": bnn.guides.Implicit,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    options = parser.parse_args()
    picture = io.BytesIO()
    bnn.singular.plot_two_weight(GUIDES, seed=0).savefig(picture, dpi=100)
    options.out.parent.mkdir(parents=True, exist_ok=True)
    Image.open(picture).convert("RGB").quantize(128).save(options.out, optimize=True)


if __name__ == "__main__":
    main()
