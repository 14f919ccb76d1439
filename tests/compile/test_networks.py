"""The layers of `torch.nn` compile and pass the check, with their weights as inputs."""

import pytest
import torch
from compile_helpers import assert_compiles, integers, real
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import weight_norm


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


def assert_layers_compile(layers, maker, call=lambda layer, x: [layer(x)]):
    assert_compiles(
        lambda x: [result for layer in layers for result in call(layer, x)],
        maker,
        closes_over=list(nn.ModuleList(layers).parameters()),
    )


IN_PLACE = (
    *(nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.ELU, nn.SELU, nn.CELU, nn.SiLU, nn.Mish, nn.RReLU),
    *(nn.Hardtanh, nn.Hardswish, nn.Hardsigmoid, lambda **options: nn.Threshold(0, 1, **options)),
)
OTHER_ACTIVATIONS = (
    *(nn.Tanh, nn.Sigmoid, nn.GELU, nn.Softplus, nn.Softsign, nn.PReLU, nn.LogSigmoid, nn.GLU),
    *(nn.Tanhshrink, nn.Softshrink, nn.Hardshrink, lambda: nn.Softmin(-1)),
)


@pytest.mark.parametrize(
    ("kinds", "options"),
    [(IN_PLACE + OTHER_ACTIVATIONS, {}), (IN_PLACE, {"inplace": True})],
    ids=["plain", "in place"],
)
def test_activations(kinds, options):
    first = nn.Linear(3, 4)
    assert_layers_compile([nn.Sequential(first, kind(**options)) for kind in kinds], real(2, 2, 3))


# fmt: off
LAYERS = {
    "linear": (real(4, 3), lambda: [
        nn.Linear(3, 2, bias=False), weight_norm(nn.Linear(3, 2)),
        nn.Sequential(nn.Flatten(0), nn.Linear(12, 1)),
    ]),
    "convolution 1d": (real(2, 4, 7), lambda: [
        nn.Conv1d(4, 2, 3, stride=2), nn.Conv1d(4, 4, 3, padding="same", dilation=2, groups=4),
        nn.Conv1d(4, 2, 3, padding=1, padding_mode="circular"), nn.ConvTranspose1d(4, 2, 3, 2),
    ]),
    "convolution 2d": (real(2, 4, 5, 6), lambda: [
        nn.Conv2d(4, 6, (2, 3), groups=2, dilation=(2, 1), bias=False),
        nn.Conv2d(4, 2, 3, padding=1, padding_mode="reflect"),
        nn.ConvTranspose2d(4, 6, 3, 2, 1, output_padding=1, groups=2),
    ]),
    "convolution 3d": (real(1, 2, 3, 4, 4), lambda: [
        nn.Conv3d(2, 3, 2, padding=1), nn.ConvTranspose3d(2, 1, 2, (1, 2, 1), dilation=2),
    ]),
    "pooling": (real(2, 2, 6, 6), lambda: [
        nn.MaxPool2d(2), nn.AvgPool2d(2), nn.AdaptiveAvgPool2d(1), nn.AdaptiveMaxPool2d(2),
        nn.LPPool2d(2, 2), nn.Sequential(nn.Flatten(2), nn.AdaptiveAvgPool1d(5), nn.MaxPool1d(2)),
    ]),
    "upsampling 1d": (real(1, 2, 4), lambda: [
        nn.Upsample(7, mode=mode) for mode in ("nearest", "nearest-exact", "linear")
    ]),
    "upsampling 2d": (real(1, 4, 3, 4), lambda: [
        nn.Upsample(scale_factor=2), nn.Upsample(scale_factor=1.5, mode="bilinear"),
        nn.UpsamplingBilinear2d((4, 7)), nn.PixelShuffle(2), nn.Unfold(2),
    ]),
    "upsampling bicubic": (real(1, 1, 3, 3), lambda: [nn.Upsample((4, 5), mode="bicubic")]),
    "upsampling 3d": (real(1, 1, 2, 2, 2), lambda: [
        nn.Upsample(3, mode=mode) for mode in ("nearest", "trilinear")
    ]),
    "normalisation": (real(3, 4, 5), lambda: [
        nn.LayerNorm(5), nn.GroupNorm(2, 4), nn.RMSNorm(5), nn.InstanceNorm1d(4, affine=True),
        nn.BatchNorm1d(4).eval(), nn.BatchNorm1d(4, track_running_stats=False),
        nn.InstanceNorm1d(4, track_running_stats=True).eval(), nn.LocalResponseNorm(2),
    ]),
    "embedding": (integers(5, 2, 3), lambda: [
        nn.Embedding(5, 2), nn.Embedding(5, 2, padding_idx=0), nn.Embedding(5, 2, sparse=True),
    ]),
    "dropout": (real(2, 3, 4, 4), lambda: [
        nn.Dropout(0.3), nn.Dropout2d(), nn.AlphaDropout(), nn.Dropout().eval(),
        nn.Sequential(nn.Linear(4, 2), nn.Dropout(inplace=True)),
    ]),
    "transformer": (real(2, 3, 4), lambda: [nn.TransformerEncoderLayer(4, 2, 8)]),
    "transformer in eval": (real(2, 3, 4), lambda: [
        nn.TransformerEncoderLayer(4, 2, 8, 0.1, "gelu", batch_first=True, norm_first=True).eval(),
    ]),
    "cells": (real(2, 3), lambda: [nn.RNNCell(3, 2), nn.GRUCell(3, 2)]),
}
# fmt: on


@pytest.mark.parametrize("name", LAYERS)
def test_layers(name):
    maker, layers = LAYERS[name]
    assert_layers_compile(layers(), maker)


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.RNN(3, 2, 2, nonlinearity="relu", bidirectional=True),
        lambda: nn.GRU(3, 2, 2, batch_first=True, dropout=0.2),
        lambda: nn.LSTM(3, 2, 2, bidirectional=True),
        lambda: nn.LSTM(3, 3, proj_size=2, bias=False),
    ],
    ids=["RNN", "GRU", "LSTM", "projected LSTM"],
)
def test_recurrent_layers(layer):
    def call(layer, x):
        output, state = layer(x)
        return [output, *state]

    assert_layers_compile([layer()], real(2, 2, 3), call)


def test_lstm_cell():
    assert_layers_compile([nn.LSTMCell(3, 2)], real(2, 3), lambda cell, x: cell(x, cell(x)))


def test_bilinear():
    assert_layers_compile([nn.Bilinear(3, 3, 2)], real(4, 3), lambda layer, x: [layer(x, x.sin())])


def test_multihead_attention():
    future = torch.ones(3, 3, dtype=torch.bool).triu(1)

    def call(layer, x):
        padding = F.pad(x[:, 1:, 0] > 0, (1, 0))
        return [
            *layer(x, x, x, key_padding_mask=padding, attn_mask=future),
            layer(x, x.sin(), x.cos(), key_padding_mask=padding, need_weights=False)[0],
        ]

    assert_layers_compile([nn.MultiheadAttention(4, 2, batch_first=True)], real(2, 3, 4), call)


def test_transformer_decoder():
    def call(layer, x):
        future = nn.Transformer.generate_square_subsequent_mask(3)
        return [layer(x, x.sin(), tgt_mask=future)]

    decoder = nn.TransformerDecoder(nn.TransformerDecoderLayer(4, 2, 4, dropout=0.0), 1)
    assert_layers_compile([decoder], real(3, 2, 4), call)


def test_contractions_and_distances():
    assert_compiles(
        lambda a, b: [
            torch.einsum("bij,kj->bki", a, b),
            torch.einsum("bii,ki,kj->j", a, b, b),
            torch.tensordot(a, b, 2),
            torch.kron(b, b),
            torch.cdist(a, b),
            torch.cdist(a, b, 1),
            F.cosine_similarity(a, b, -1),
            torch.vmap(lambda x: F.linear(x, b).tanh())(a),
        ],
        real(2, 3, 3),
        real(3, 3),
    )
