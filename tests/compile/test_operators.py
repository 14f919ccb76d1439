"""Every entry of the operator table against torch, in value and gradient."""

import math

import pytest
import torch
from compile_helpers import (
    assert_matches_torch,
    exactly,
    flags,
    integers,
    positive,
    real,
    run,
    two_sets,
    unit,
    with_loss,
    zero,
)
from torch import linalg, special
from torch.nn import functional as F

from pyro_bnn.compile.operators import OPERATORS
from pyro_bnn.compile.record import record
from pyro_bnn.distributions.special import gammainc, gammaincinv

aten = torch.ops.aten
MASK = torch.tensor([True, False, True])
KINKS = exactly(-6.0, -3.0, -1.0, -0.5, 0.0, 0.5, 1.0, 3.0, 6.0, 25.0)


def each(names):
    return lambda *args: [getattr(torch, name)(*args) for name in names.split()]


def definite(x):
    return x @ x.mT + torch.eye(x.shape[-1])


def put(x, index, value):
    x = x.clone()
    x[index] = value
    return x


def written_behind_autograd(x):
    y = 2 * x
    y.detach()[1:].clamp_(min=0)
    return y * x


def activations(x):
    return [
        *each("abs relu sigmoid tanh sign")(x),
        *(f(x) for f in (F.silu, F.mish, F.gelu, F.selu, F.logsigmoid, F.softplus, F.hardtanh)),
        *(f(x) for f in (F.relu6, F.leaky_relu, F.elu, F.hardswish, F.hardsigmoid, F.softsign)),
        *(f(x) for f in (F.hardshrink, F.softshrink, F.tanhshrink, F.rrelu)),
        F.celu(x, 0.5),
        F.gelu(x, approximate="tanh"),
        F.softplus(x, 2, 1.5),
        F.leaky_relu(x, 0.3),
        F.elu(x, 0.4),
        F.threshold(x, 0.5, -2),
        F.prelu(x, x[-2:-1]),
    ]


def clamps(x, y):
    return [
        x.clamp(-1, 1),
        x.clamp(max=0),
        x.clamp_min(0),
        x.clamp_max(0.5),
        x.clamp(min=y),
        x.clamp(y - 1, y + 1),
        x.clamp_max(y),
        *each("maximum minimum fmax fmin")(x, y),
    ]


def norms(x):
    return [
        *(linalg.vector_norm(x, order, 1) for order in (0, 0.5, 1, 2, 3, math.inf, -math.inf)),
        x.norm(),
        aten.norm(x, 2, [0], True),
        F.normalize(x + 1, dim=1),
        x.std(1),
    ]


def extremes(x):
    return [
        *each("max min argmax argmin")(x),
        *x.max(1),
        *x.min(0, keepdim=True),
        x.amax((0, 1)),
        x.amin(-1, keepdim=True),
        x.argmax(1, keepdim=True),
        *x.sort(stable=True, descending=True),
        *x.sort(dim=0, stable=True),
    ]


def max_pools(x):
    return [
        F.max_pool1d(x[0], 2),
        F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
        F.max_pool2d(x, (2, 3), (1, 2), dilation=2),
        F.max_pool3d(x, 2),
        F.adaptive_max_pool2d(x, (2, 4)),
        F.adaptive_max_pool3d(x, (1, 3, 2)),
    ]


# fmt: off
CASES = {
    "incomplete gamma, with both gradients": (
        lambda a, x, p: [gammainc(a, x), *(gammaincinv(a * k, p) for k in (0.1, 1, 30))],
        positive(6),
        positive(6),
        unit(6),
    ),
    "after exp": (lambda x: [x.exp().log(), x.exp() ** 2], real(3)),
    "smooth": (
        each("asinh atan cos cosh erf erfc exp exp2 expm1 i0 neg sin sinh ceil floor round trunc"),
        real(5),
    ),
    "on the unit interval": (
        lambda x: [*each("acos asin atanh erfinv tan logit")(x), special.ndtri(x)], unit(5)
    ),
    "on positive numbers": (
        lambda x: [
            *each("log log10 log1p log2 sqrt rsqrt reciprocal lgamma digamma")(x),
            (x + 1).acosh(), x.polygamma(1), special.log_ndtr(-3 * x), x.round(decimals=1),
        ],
        positive(5),
    ),
    "binary": (
        lambda x, y: [
            *each("add sub mul div atan2 fmod hypot remainder logaddexp xlogy rsub")(x, y),
            x.add(y, alpha=2), x.sub(y, alpha=3), torch.rsub(x, 2, alpha=3), 2 / y, x % -0.7,
            x.div(y, rounding_mode="floor"), x.div(y, rounding_mode="trunc"),
            x.detach() // y.detach(), special.xlog1py(x, y),
        ],
        real(2, 3), positive(3),
    ),
    "incomplete gamma": (
        lambda a, x: each("igamma igammac")(a.detach(), x), positive(3), positive(3)
    ),
    "powers": (
        lambda x, y: [x**2, x**3.0, x**-1, x**0, y**0.3, y**x, 2**x], real(4), positive(4)
    ),
    "powers of zero": (
        lambda x, y: [x**2, x**1.0, x**0, x**1.5, x**y, torch.xlogy(x, y + 1), x.i0()],
        zero(3), exactly(0.0, 1.0, 2.0),
    ),
    "comparisons": (
        lambda x, y: [*each("eq ne lt le gt ge")(x, y), x > 0.5], KINKS, zero(10)
    ),
    "logic": (
        lambda a, b: [
            *each("logical_and logical_or logical_xor add mul")(a, b), a & b, a | b, a ^ b, ~a,
            a.logical_not(), a.all(), a.any(1), a.sum(), a.cumsum(1), a * 0.5,
        ],
        flags(2, 5), flags(5),
    ),
    "integers": (
        lambda n, x: [
            n / 2, (n - 3) // 2, (n - 3) % 4, n**2, n**0.5, n * x, n.exp(), n.sigmoid(),
            (n + 1).lgamma(), (n + 1).rsqrt(), n.clamp(min=1.5), (3 * x).long(), x.bool(),
            (n - 3).abs(), n.sum(dtype=torch.float64), x.double() * 2,
        ],
        integers(7, 6), real(6),
    ),
    "not finite": (
        lambda x: [
            (y := x + torch.tensor([0, math.inf, -math.inf, math.nan])).isnan(), y.isinf(),
            y.nan_to_num(1.0, 2.0, -3.0), y.isfinite(), y[::2].logsumexp(0), y[::2].softmax(0),
        ],
        real(4),
    ),
    "selection": (
        lambda x, m: [x.where(m, -x), x.where(m, 1), x.masked_fill(m, 3), x.masked_fill(m, x[0])],
        real(6), flags(6),
    ),
    "activations": (activations, real(10)),
    "activations at kinks": (activations, KINKS),
    "clamps": (clamps, real(10), real(10)),
    "clamps at kinks": (clamps, KINKS, zero(10)),
    "losses": (
        lambda x, y, labels: [
            F.binary_cross_entropy_with_logits(x, y),
            F.binary_cross_entropy_with_logits(0 * x + x - x.detach(), y, reduction="none"),
            F.binary_cross_entropy_with_logits(
                x, y, y[0].detach(), reduction="sum", pos_weight=y[1].detach()
            ),
            F.binary_cross_entropy(x.sigmoid(), y), F.mse_loss(x, y), F.huber_loss(x, y),
            F.cross_entropy(x, labels), F.one_hot(labels, 3),
        ],
        real(4, 3), unit(4, 3), integers(3, 4),
    ),
    "sums": (
        lambda x: [
            *each("sum mean prod var std")(x), x.sum((0, 2), keepdim=True), x.sum(()), x.mean(-1),
            x.prod(1), x.var(1, correction=0, keepdim=True), x.std((0, 1)), x.logsumexp((0, 2)),
            *torch.var_mean(x, 1),
        ],
        real(2, 3, 2),
    ),
    "scans": (
        lambda x: each("cumsum cumprod logcumsumexp softmax log_softmax")(x, -1), real(2, 3)
    ),
    "products with zeros": (lambda x: [x.prod(), x.cumprod(0)], exactly(2.0, 0.0, 3.0)),
    "scalars with a dimension": (
        lambda x: [
            *each("sum mean cumsum cumprod logsumexp logcumsumexp softmax log_softmax")(x, -1),
            *x.max(0), x.transpose(0, -1), x.t(), x.squeeze(0),
        ],
        real(),
    ),
    "norms": (norms, real(2, 3)),
    "norms at zero": (norms, zero(2, 3)),
    "extremes": (lambda x: [*extremes(x), *x.topk(2), *x.topk(1, 0, False)], real(3, 4)),
    "extremes with ties": (extremes, zero(3, 4)),
    "creation": (
        lambda x: [
            torch.zeros(2), torch.ones(2), torch.full((2,), 3.5), torch.eye(2, 3), torch.arange(4),
            torch.arange(1, 2, 0.25), torch.arange(2, 5), torch.zeros_like(x), torch.ones_like(x),
            torch.full_like(x, 2), x.new_zeros(2), x.new_ones(2), x.new_full((2,), 4),
            torch.empty(2).fill_(1), torch.empty_like(x).copy_(x), x.new_empty(3).copy_(x[0]),
            torch.empty_strided((2,), (1,)).fill_(x[0, 0]), torch.tensor([1.0, 2.0]),
            x.new_empty_strided((2,), (1,)).fill_(2), x.clone().zero_(),
        ],
        real(2, 3),
    ),
    "views": (
        lambda x: [
            x.permute(2, 0, 1), x.transpose(0, -1).reshape(-1), x.view(6, 4), x[0].t(), x[...],
            x[:, None].expand(-1, 2, -1, -1), x[:1].squeeze(), x[:, -1], x[:, 1:, ::2], x[:, 5:],
            x[..., -3:-1], x.diagonal(1, 2, 1), *x.unbind(-1), *x.split(2, 1), x.unfold(2, 2, 1),
            *x.split([1, 3], -1), *x.unsafe_chunk(2, 2), x.as_strided((2, 2), (1, 5), 3),
            aten._reshape_alias(x, (24,), (1,)),
        ],
        real(2, 3, 4),
    ),
    "rearranging": (
        lambda x: [
            x.flip(0, 1), x.roll(1), x.roll((1, -1), (0, 1)), x.repeat(2, 1, 2), x.tril(),
            x.triu(1), x.diag_embed(), x.diag_embed(1, 2, 0), x.diag_embed(-1, 0, 1), x[0].diag(),
            torch.stack([x, 2 * x], -1), torch.cat([x, torch.empty(0), x.long()], 1),
            x.repeat_interleave(2, 1), x.repeat_interleave(torch.tensor([1, 2]), 0),
        ],
        real(2, 3),
    ),
    "padding": (
        lambda x: [
            F.pad(x, (1, -1, 0, 2), value=3), F.pad(x[0], (1, 2), "circular"),
            *(
                F.pad(x[(0,) * (3 - n)], (1, 2) * n, mode)
                for n in (1, 2, 3) for mode in ("reflect", "replicate")
            ),
            F.pad(x[0], (-1, 2), "reflect"), F.pad(x[0], (2, -1), "replicate"),
        ],
        real(1, 3, 3, 4),
    ),
    "gathers": (
        lambda x, i: [
            x[i], x[:, i - 3], x[i, :, i], x[i[0, :, None], i[1]], x[MASK], x[:, MASK, 1:],
            x.index_select(1, i[0]), x.index_select(-1, i[0, 0]), x[0].gather(1, i),
            x[0].gather(-2, i), F.embedding(i, x[0]), F.embedding(i, x[0], padding_idx=1),
            x.masked_select(MASK), aten._unsafe_index(x, [i]),
        ],
        real(3, 3, 3), integers(3, 2, 2),
    ),
    "scatters": (
        lambda x, y, i: [
            x.scatter(1, i[:, :1], y[:2, :1]), x.scatter(0, i, 2.0),
            x.scatter_add(-1, i, y.detach()), x.scatter_add(0, i, y[1:, 1:]),
            x.index_add(1, i[0], y[:, :2], alpha=2), x.index_put((i[0],), y[0], accumulate=True),
            put(x, (slice(None), i[0, :1]), y[:, :1]), x.index_copy(0, i[0, :1], y[:1]),
            x.index_fill(1, i[0], 3.0),
        ],
        real(3, 3), real(3, 3), integers(3, 2, 2),
    ),
    "writes through masks": (
        lambda x, y, m: [
            put(x, x > 0, 0), put(x, m, y[0]), put(x, (slice(None), m), y[0, 0]),
            put(x, MASK, y[:2]), put(x, (MASK, MASK), y[0, :2]), put(x, (..., MASK), y[:, :2]),
            put(x, y[0] > y[0].min(), y[:2, :1]), put(x, (..., y[0] > y[0].min()), y[:, 1:]),
            x.index_put((m,), y[0], accumulate=True),
        ],
        real(3, 3), real(3, 3), flags(3),
    ),
    "writes behind autograd": (written_behind_autograd, real(6)),
    "products": (
        lambda a, b, v: [
            a[0] @ b[0], a @ b, a @ b[0], a[0] @ v, v @ v, a[0].trace(), v.outer(v),
            torch.addmm(v, a[0], b[0], beta=2, alpha=3), torch.addmm(v, a[0], b[0], beta=0),
            torch.addmv(v, a[0], v, alpha=2), torch.baddbmm(v, a, b, beta=0.5),
        ],
        real(2, 3, 3), real(2, 3, 3), real(3),
    ),
    "bilinear forms and distances": (
        lambda a, w: [F.bilinear(a, a.sin(), w), torch.cdist(a, w), torch.cdist(a, a, 1)],
        real(4, 3), real(2, 3, 3),
    ),
    "tall products": (lambda a, b: [a @ b, a @ b[:, 0]], real(130, 2), real(2, 3)),
    "triangular": (
        lambda a, b: [
            factor := linalg.cholesky(definite(a)),
            upper := linalg.cholesky(definite(a), upper=True),
            linalg.solve_triangular(factor, b, upper=False),
            linalg.solve_triangular(a, b.mT, upper=True, left=False, unitriangular=True),
            torch.cholesky_solve(b, factor), torch.cholesky_solve(b, upper, upper=True),
            torch.cholesky_inverse(factor), linalg.cholesky_ex(definite(a)).info,
        ],
        real(2, 3, 3), real(3, 2),
    ),
    "solves": (
        lambda a, b: [
            linalg.inv(m := a + 4 * torch.eye(3)), linalg.solve(m, b), linalg.solve(m, b[:, 0]),
            linalg.solve(m, b.mT), linalg.solve(m, b.mT[None], left=False), *linalg.slogdet(a),
            linalg.det(a), m.logdet(), linalg.matrix_exp(a),
        ],
        real(2, 3, 3), real(3, 2),
    ),
    "convolutions": (
        lambda x, w, b: [
            F.conv2d(x, w, b, (2, 1), (1, 2), (1, 2), 2), F.conv1d(x[0, :, :2], w[:, 0]),
            F.conv_transpose2d(x, w, b, (2, 3), 1, (1, 0), 2, (1, 2)),
        ],
        real(2, 4, 5, 5), real(4, 2, 2, 3), real(4),
    ),
    "max pooling": (max_pools, real(2, 2, 5, 6)),
    "max pooling with ties": (max_pools, zero(2, 2, 5, 6)),
    "average pooling": (
        lambda x: [
            F.avg_pool1d(x[0], 2), F.avg_pool2d(x, 3, 2, 1, ceil_mode=True), F.avg_pool3d(x, 2),
            F.avg_pool2d(x, 3, 2, 1, True, count_include_pad=False),
            F.avg_pool2d(x, 2, divisor_override=3), F.adaptive_avg_pool2d(x, (3, 4)),
            F.adaptive_avg_pool3d(x, (1, 2, 7)),
        ],
        real(2, 2, 5, 6),
    ),
    "normalisation": (
        lambda x, w, b: [
            F.layer_norm(x, (4,), w, b), F.layer_norm(x, (4, 4)), F.group_norm(x, 2, w, b),
            F.group_norm(x, 4), F.batch_norm(x, None, None, w, b, training=True),
            F.batch_norm(x, b.detach(), w.detach(), w, b, eps=0.1),
        ],
        real(2, 4, 4), positive(4), real(4),
    ),
    "attention": (
        lambda q, k, v: [
            F.scaled_dot_product_attention(q, k, v, scale=0.3),
            F.scaled_dot_product_attention(q, k, v, is_causal=True),
            F.scaled_dot_product_attention(q, k, v, MASK[:2, None] & MASK),
            F.scaled_dot_product_attention(q[0], k[0], v[0], MASK[:2, None] & MASK),
            F.scaled_dot_product_attention(q, k[:, :2], v[:, :2], enable_gqa=True),
        ],
        real(1, 4, 2, 2), real(1, 4, 3, 2), real(1, 4, 3, 2),
    ),
}
# fmt: on


@pytest.mark.parametrize("name", CASES)
def test_value_and_gradient(name):
    assert_matches_torch(*CASES[name])


def record_gpu_attention(inputs):
    """This kernel has no CPU form, but tensors without data can run it."""
    return record(
        lambda *args: aten._scaled_dot_product_efficient_attention(*args, False, scale=0.3)[:1],
        [tensor.detach().to("meta") for tensor in inputs],
    )


ATTENTION_INPUTS = real(1, 2, 3, 4), real(1, 2, 5, 4), real(1, 2, 5, 4), real(1, 2, 3, 5)


def test_gpu_attention():
    inputs, _ = two_sets(ATTENTION_INPUTS)
    (result,) = run(record_gpu_attention(inputs), inputs)
    torch.testing.assert_close(result, F.scaled_dot_product_attention(*inputs, scale=0.3))


GPU_CELLS = {"_thnn_fused_lstm_cell": torch.nn.LSTMCell, "_thnn_fused_gru_cell": torch.nn.GRUCell}


@pytest.mark.parametrize(("name", "kind"), GPU_CELLS.items())
def test_a_gpus_recurrent_cell_is_the_cpus(name, kind):
    cell, x, state = kind(2, 3).requires_grad_(False), torch.randn(4, 2), torch.randn(4, 3)
    arguments = x @ cell.weight_ih.T, state @ cell.weight_hh.T, state, cell.bias_ih, cell.bias_hh
    found = OPERATORS[name].function(*(tensor.numpy() for tensor in arguments))
    expected = cell(x, (state, state)) if "lstm" in name else (cell(x, state),)
    torch.testing.assert_close(tuple(map(torch.from_dlpack, found)), expected)


@pytest.mark.parametrize(("reverse", "bias"), [(False, True), (True, False)])
def test_an_lstm_layer_is_its_cell_at_each_step(reverse, bias):
    cell, x = torch.nn.LSTMCell(2, 3, bias).requires_grad_(False), torch.randn(5, 4, 2)
    start = carry = torch.randn(4, 3), torch.randn(4, 3)
    states = torch.empty(5, 4, 3)
    for step in range(5)[:: -1 if reverse else 1]:
        carry = cell(x[step], carry)
        states[step] = carry[0]
    weights = [*cell.parameters(), cell.weight_ih, cell.weight_hh][:4]
    arrays = (tensor.numpy() for tensor in (x, *weights, *start))
    found = OPERATORS["mkldnn_rnn_layer"].function(*arrays, reverse, (), 2, 3, 1, bias)
    torch.testing.assert_close(tuple(map(torch.from_dlpack, found)), (states, *carry))


@pytest.mark.parametrize(
    ("limit", "cases"),
    [("CACHED_PATCHES", ["convolutions"]), ("_MAX_OFFSETS", ["convolutions", "max pooling"])],
    ids=["in parts", "by XLA's own windows"],
)
def test_large_windows(limit, cases, monkeypatch):
    monkeypatch.setattr(f"pyro_bnn.compile.operators.windows.{limit}", 0)
    for name in cases:
        assert_matches_torch(*CASES[name])


def test_every_entry_is_reached():
    reached = {*record_gpu_attention(two_sets(ATTENTION_INPUTS)[0]).graph.operators, *GPU_CELLS}
    reached.add("mkldnn_rnn_layer")  # Not every build of torch has it.
    for function, *makers in CASES.values():
        reached |= record(with_loss(function), two_sets(makers)[0]).graph.operators
    assert set(OPERATORS) - reached == set()


def test_an_index_out_of_range_reads_nan():
    x, index = torch.ones(3, 2), torch.tensor([0, 1])
    recording = record(lambda x, i: [x[i], F.embedding(i, x), x.index_select(0, i)], [x, index])
    for result in run(recording, [x, torch.tensor([0, 3])]):
        assert result.isnan().all(1).tolist() == [False, True]
