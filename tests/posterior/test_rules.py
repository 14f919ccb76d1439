"""Each rule of the single pass against brute-force sampling, which uses nothing of ours."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import pyro_bnn as bnn
from pyro_bnn.posterior.single_pass.rules import RULES
from pyro_bnn.posterior.single_pass.rules.table import REWRITES
from pyro_bnn.posterior.tracing.graph import name_of

DRAWS = 20_000
aten = torch.ops.aten


def carried(function, means, variances, **options):
    """Our moments of `function`, whose arguments are independent Gaussian sites."""
    names = [f"a{index}" for index in range(len(means))]

    def model(x=None):
        priors = (dist.Normal(0.0, 1.0).expand(mean.shape).to_event() for mean in means)
        pyro.deterministic("out", function(*map(pyro.sample, names, priors)))

    fit = bnn.from_moments(
        model,
        dict(zip(names, means, strict=True)),
        dict(zip(names, variances, strict=True)),
        linearise=options.pop("linearise", False),
    )
    prediction = fit.predict(None, method="single_pass", site="out", **options)
    return prediction.mean, prediction.epistemic


def sampled(function, means, variances, draws=DRAWS):
    values = [
        m + v.sqrt() * torch.randn(draws, *m.shape) for m, v in zip(means, variances, strict=True)
    ]
    try:
        outputs = torch.vmap(function)(*values)
    except RuntimeError:
        outputs = torch.stack([function(*each) for each in zip(*values, strict=True)])
    return outputs.mean(0), outputs.var(0)


def check(function, *shapes, spread, tolerance=0.06, draws=DRAWS, **options):
    means = [torch.randn(shape) for shape in shapes]
    variances = [spread**2 * (0.5 + torch.rand(shape)) for shape in shapes]
    mean, variance = carried(function, means, variances, **options)
    true_mean, true_variance = sampled(function, means, variances, draws)
    floor = true_variance.mean()
    assert mean.shape == true_mean.shape
    assert ((mean - true_mean).abs() / (true_variance + floor).sqrt()).max() < tolerance
    assert ((variance - true_variance).abs() / (true_variance + floor / 2)).max() < tolerance


def gelu_by_hand(x):
    return 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x.pow(3))))


def layer_norm_by_hand(x):
    centred = x - x.mean(-1, keepdim=True)
    return centred / torch.sqrt(centred.pow(2).mean(-1).unsqueeze(-1) + 1e-5)


def softmax_by_hand(x):
    raised = (x - x.amax(-1, keepdim=True)).exp()
    return raised / raised.sum(-1, keepdim=True)


def written_in_place(x):
    out = x.new_zeros(3, 6)
    row = out[1]
    out[:, :4] = x
    out[0].mul_(3)
    out.view(-1)[-1] = 2.0
    out[2, :2].zero_()
    return torch.cat([out[0], row, out[2]])


INDEX = torch.tensor([2, 0, 0, 1])
MASK = torch.tensor([True, False, True, True])
MATRIX = torch.linspace(-1, 1, 12).reshape(4, 3).cos()
PICTURE, VOLUME = (1, 2, 5, 4), (1, 1, 3, 4, 4)

# These are exact or nearly so at any variance.
ACTIVATIONS = {
    **{
        module.__name__: module()
        for module in (
            *(nn.ReLU, nn.LeakyReLU, nn.ReLU6, nn.Hardtanh, nn.Tanh, nn.Sigmoid, nn.SiLU, nn.GELU),
            *(nn.Mish, nn.Softplus, nn.ELU, nn.SELU, nn.CELU, nn.LogSigmoid, nn.Tanhshrink),
        )
    },
    "RReLU": nn.RReLU().eval(),
    "in place": lambda x: (x * 1).relu_(),
    "abs": torch.abs,
    "clamp": lambda x: x.clamp(max=0.3),
    "exp": lambda x: (x / 2).exp(),
    "sin": torch.sin,
    "square": lambda x: x * x,
    "the same slice twice": lambda x: x[0] * x[0],
    "swish by hand": lambda x: x * torch.sigmoid(x),
    "gelu by hand": gelu_by_hand,
    "softplus by hand": lambda x: torch.log(1 + torch.exp(x)),
    "residual": lambda x: x + x.tanh(),
    "cancelling": lambda x: 3 * x - 2 * x,
}

EXACT = {
    "sum": (lambda a, b: torch.sub(a, b, alpha=2) + 1, (3, 4), (4,)),
    "gate": (lambda a, b: a * b, (3, 4), (3, 4)),
    "swiglu": (lambda a, b: F.silu(a) * b, (3, 4), (3, 4)),
    "glu": (F.glu, (3, 4)),
    "where": (lambda a, b: torch.where(MASK, a, 2 * b).masked_fill(~MASK[INDEX], 1), (4,), (4,)),
    "cast": (lambda a: (1 - a.double() / 3).float(), (4,)),
    "linear": (F.linear, (3, 4), (2, 4), (2,)),
    "linear with a vector": (F.linear, (3, 4), (4,)),
    "fixed linear": (lambda a: a @ MATRIX, (2, 4)),
    "addmm": (lambda c, a, b: torch.addmm(c, a, b, beta=2, alpha=0.5), (2,), (3, 4), (4, 2)),
    "addmv": (torch.addmv, (3,), (3, 4), (4,)),
    "mm, mv, dot": (
        lambda a, b, c, d: a.mm(b).mv(c).sum() * 0 + d.dot(c),
        (1, 1),
        (1, 3),
        (3,),
        (3,),
    ),
    "bmm": (torch.bmm, (2, 3, 4), (2, 4, 2)),
    "baddbmm": (torch.baddbmm, (2, 3, 2), (2, 3, 4), (2, 4, 2)),
    "einsum": (lambda a, b: torch.einsum("bij,kj->bki", a, b), (2, 3, 4), (5, 4)),
    "conv1d": (lambda a, w: F.conv1d(a, w, padding="same"), (1, 2, 6), (3, 2, 3)),
    "conv2d": (lambda *a: F.conv2d(*a, stride=2, padding=1), PICTURE, (3, 2, 3, 3), (3,)),
    "grouped conv": (lambda a, w: F.conv2d(a, w, groups=2), PICTURE, (4, 1, 2, 2)),
    "transposed conv": (lambda a, w: F.conv_transpose2d(a, w, stride=2), PICTURE, (2, 1, 3, 3)),
    "embedding": (lambda table: F.embedding(INDEX, table), (3, 2)),
    "embedding bag": (
        lambda table: F.embedding_bag(INDEX, table, torch.tensor([0, 2, 2]), padding_idx=1),
        (3, 2),
    ),
    "batch norm": (
        lambda a, w, b: F.batch_norm(a, MATRIX[0, :2], MATRIX[1, :2], w, b),
        *(PICTURE, (2,), (2,)),
    ),
    "sum and mean": (lambda a: a.sum(0).mean(-1, keepdim=True), (3, 2, 4)),
    "cumsum": (lambda a: a.cumsum(1), (3, 4)),
    "trace": (torch.trace, (3, 3)),
    "index_add": (lambda a, b: a.index_add(0, INDEX, b), (3,), (4,)),
    "scatter_add": (lambda a: torch.ones(3).scatter_add(0, INDEX, a), (4,)),
    "fold": (lambda a: F.fold(a, (3, 3), 2), (1, 4, 4)),
    "avg_pool1d": (lambda a: F.avg_pool1d(a, 2), (1, 2, 6)),
    "avg_pool2d": (lambda a: F.avg_pool2d(a, 3, 2, 1, count_include_pad=False), PICTURE),
    "padded avg_pool2d": (lambda a: F.avg_pool2d(a, 4, 4, 2), PICTURE),
    "avg_pool3d": (lambda a: F.avg_pool3d(a, 2), VOLUME),
    "adaptive_avg_pool2d": (lambda a: F.adaptive_avg_pool2d(a, (3, 1)), PICTURE),
    "adaptive_avg_pool3d": (lambda a: F.adaptive_avg_pool3d(a, 2), VOLUME),
    **{
        f"{mode} {len(shape) - 2}d": (
            lambda a, mode=mode: F.interpolate(a, scale_factor=1.5, mode=mode),
            shape,
        )
        for shape, modes in [
            ((1, 2, 4), ["linear"]),
            (PICTURE, ["bilinear", "bicubic"]),
            (VOLUME, ["trilinear"]),
        ]
        for mode in (*modes, "nearest", "nearest-exact")
    },
    **{
        f"antialiased {mode}": (
            lambda a, mode=mode: F.interpolate(a, (3, 2), mode=mode, antialias=True),
            PICTURE,
        )
        for mode in ("bilinear", "bicubic")
    },
    **{
        f"{mode} pad {len(shape) - 2}d": (
            lambda a, mode=mode: F.pad(a, (1, 0) * (a.dim() - 2), mode),
            shape,
        )
        for shape in ((1, 2, 4), PICTURE, VOLUME)
        for mode in ("reflect", "replicate")
    },
    "constant pad": (lambda a: F.pad(a, (1, 2), value=5.0), (3, 4)),
    "circular pad": (lambda a: F.pad(a, (1, 1, 1, 0), "circular"), PICTURE),
    "reshaping": (lambda a: a.view(2, 6).t().reshape(3, 4).unsqueeze(0).flatten(), (3, 4)),
    "axes": (
        lambda a: a.unflatten(1, (2, 2)).permute(2, 0, 1).transpose(0, 1)[:1].squeeze(),
        (3, 4),
    ),
    "slicing": (lambda a: a[1:, ::2].flip(0).roll(1, 1).expand(2, 2, 2).repeat(1, 2, 1), (3, 4)),
    "indexing": (lambda a: a[INDEX][:, MASK].index_select(1, INDEX).gather(0, INDEX[None]), (3, 4)),
    "take": (lambda a: a.take(INDEX).masked_select(MASK), (3, 4)),
    "joining": (lambda a, b: torch.stack([torch.cat([a, MATRIX[0], b])] * 2), (2,), (3,)),
    "splitting": (
        lambda a: a.split(3, 1)[1] + a.split([1, 3], 1)[0] + a.unbind(1)[1][:, None],
        (3, 4),
    ),
    "triangles": (lambda a: a.tril().diagonal(-1).diag_embed().triu(), (3, 3)),
    "windows": (lambda a: F.unfold(a, 2).unfold(1, 2, 2), PICTURE),
    "shuffles": (
        lambda a: F.pixel_unshuffle(F.pixel_shuffle(F.channel_shuffle(a, 2), 2), 2),
        (1, 4, 2, 2),
    ),
    "scatter": (lambda a, b: a.scatter(0, INDEX[:2], b).scatter(0, INDEX[3:], 7.0), (4,), (2,)),
    "index_copy": (
        lambda a, b: a.index_copy(0, INDEX[:2], b).index_fill(0, INDEX[3:], 2),
        (4,),
        (2,),
    ),
    "masked_scatter": (lambda a, b: a.masked_scatter(MASK, b), (4,), (3,)),
    "slice_scatter": (
        lambda a, b: a.slice_scatter(b[:1], 0, 0, 1).select_scatter(b[1], 0, 2),
        (3, 2),
        (2, 2),
    ),
    "index_put": (lambda a, b: a.index_put((INDEX[:2],), b), (4,), (2,)),
    "kernels' own names": (
        lambda a: aten._unsafe_view(aten._adaptive_avg_pool2d(a, (2, 2)), (-1,)),
        PICTURE,
    ),
    "fill": (lambda a: torch.cat([a, a.clone().fill_(2)]), (4,)),
    "writes through views": (written_in_place, (3, 4)),
}

# These are linearised, so they are right where the variance is small.
FIRST_ORDER = {
    "quotient": (lambda a, b: a / (b.exp() + 1), (3, 4), (3, 4)),
    "root": (lambda a: (a.abs() + 1).sqrt(), (3, 4)),
    "maximum": (torch.max, (3, 4), (3, 4)),
    "prelu": (F.prelu, (3, 4), (4,)),
    "layer norm": (lambda a, w, b: F.layer_norm(a, (4,), w, b), (3, 4), (4,), (4,)),
    "rms norm": (lambda a, w: F.rms_norm(a, (4,), w), (3, 4), (4,)),
    "group norm": (lambda a, w: F.group_norm(a, 2, w), (2, 4, 3), (4,)),
    "weight norm": (torch._weight_norm, (3, 4), (3, 1)),
    "instance norm": (F.instance_norm, (2, 2, 5)),
    "batch statistics": (lambda a: F.batch_norm(a, None, None, training=True), (5, 2)),
    "layer norm by hand": (layer_norm_by_hand, (3, 4)),
    "rms norm by hand": (lambda a: a * torch.rsqrt(a.pow(2).mean(-1, keepdim=True)), (3, 4)),
    "standardised by hand": (lambda a: (a - a.mean(0)) / a.std(0), (5, 3)),
    "var_mean": (lambda a: torch.stack([*torch.var_mean(a, 1), *torch.std_mean(a, 1)]), (3, 4)),
    "normalize": (F.normalize, (3, 4)),
    "softmax": (lambda a: a.masked_fill(~MASK, -torch.inf).softmax(-1), (3, 4)),
    "log_softmax": (lambda a: a.log_softmax(0), (3, 4)),
    "softmax by hand": (softmax_by_hand, (3, 4)),
    "reductions": (lambda a: torch.stack([a.logsumexp(1), a.prod(1), a.amin(1)]), (3, 4)),
    "norm": (lambda a: aten.norm(a, 2, [1]), (3, 4)),
    "max": (lambda a: torch.cat([a.max(1)[0], a.min()[None], a.median(0)[0]]), (3, 4)),
    "order": (lambda a: torch.cat([a.sort()[0], a.topk(2)[0], a.kthvalue(2, 0, True)[0]]), (4,)),
    "max_pool1d": (lambda a: F.max_pool1d(a, 2), (1, 2, 6)),
    "max_pool2d": (lambda a: F.max_pool2d(a, 3, 2, 1), PICTURE),
    "max_pool3d": (lambda a: F.max_pool3d(a, 2), VOLUME),
    "adaptive_max_pool2d": (lambda a: F.adaptive_max_pool2d(a, 2), PICTURE),
    "adaptive_max_pool3d": (lambda a: F.adaptive_max_pool3d(a, 2), VOLUME),
    "attention's softmax": (lambda a: aten._safe_softmax(a, -1), (3, 4)),
    "attention to values": (
        lambda v: F.scaled_dot_product_attention(*[MATRIX[None]] * 2, v, is_causal=True),
        (1, 4, 3),
    ),
}
SLOW = pytest.mark.filterwarnings("ignore:There is a performance drop")


@SLOW
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_match_sampling_at_a_large_variance(name):
    kinked = name in ("ELU", "SELU", "CELU")
    check(ACTIVATIONS[name], (3, 4), spread=0.7, tolerance=0.1 if kinked else 0.06, draws=100_000)


@SLOW
@pytest.mark.parametrize("name", EXACT)
def test_exact_rules_match_sampling_at_a_large_variance(name):
    check(*EXACT[name], spread=0.7, tolerance=0.07)


@SLOW
@pytest.mark.parametrize("name", FIRST_ORDER)
def test_linearised_rules_match_sampling_at_a_small_variance(name):
    check(*FIRST_ORDER[name], spread=0.001)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_for_laplace_activations_are_linearised(name):
    mean, variance = torch.randn(3, 4), torch.rand(3, 4)
    found = carried(ACTIVATIONS[name], [mean], [variance], linearise=True)
    jacobian = torch.autograd.functional.jacobian(ACTIVATIONS[name], mean)
    torch.testing.assert_close(found[0], ACTIVATIONS[name](mean))
    torch.testing.assert_close(found[1], (jacobian.square() * variance).sum((-2, -1)))


def test_every_entry_in_the_tables_has_a_case(monkeypatch):
    from pyro_bnn.posterior.gaussian import trace

    seen, rewrite = set(), trace.to_known_operators

    def noting(recorder, op, args, kwargs):
        seen.add(name_of(op))
        return rewrite(recorder, op, args, kwargs)

    monkeypatch.setattr(trace, "to_known_operators", noting)
    cases = [*EXACT.values(), *FIRST_ORDER.values(), *((f, (3, 4)) for f in ACTIVATIONS.values())]
    for function, *shapes in cases:
        carried(function, [torch.randn(s) for s in shapes], [torch.ones(s) for s in shapes])
    in_network_tests = {"lstm", "gru", "rnn_tanh", "rnn_relu", "unsafe_split"}
    assert (RULES.keys() | REWRITES.keys()) - seen - in_network_tests == {
        "take_positions"
    }  # From max pooling.


def chain(a, w, b):
    hidden = F.layer_norm(F.linear(a, w, b).tanh(), (6,))
    left, right = hidden.chunk(2, -1)
    joined = torch.cat([right, left[:, :1] * 0 + 1], -1).t().flip(0).t()
    return (joined.softmax(-1) @ MATRIX).unsqueeze(1).sum(-1)


def test_the_full_covariance_follows_units_through_norms_moves_and_sums():
    shapes = (2, 2), (6, 2), (6,)
    check(chain, *shapes, spread=0.001, covariance="full")
    with pytest.raises(AssertionError):
        check(chain, *shapes, spread=0.001, tolerance=0.2)


def test_weights_around_an_uncertain_centre_are_not_taken_as_independent():
    check(lambda centre, w: (centre + w) @ MATRIX, (), (4,), spread=0.5)
    check(lambda centre, w: MATRIX.T @ (centre + w), (), (4,), spread=0.5)


@given(
    mean=st.floats(-1e4, 1e4),
    log_spread=st.floats(-12, 4),
    name=st.sampled_from(["ReLU", "LeakyReLU", "ReLU6", "abs", "Tanh", "SiLU"]),
)
def test_activations_keep_their_bounds_at_any_scale(mean, log_spread, name):
    """Slopes are at most 1.1, which bounds both the mean's shift and the variance."""
    mean, variance = torch.tensor([mean, mean / 1e4]), torch.full((2,), 2 * log_spread).exp()
    found_mean, found_variance = carried(ACTIVATIONS[name], [mean], [variance])
    rounding = 3e-7 * mean.abs()
    assert ((found_mean - ACTIVATIONS[name](mean)).abs() <= 1.1 * variance.sqrt() + rounding).all()
    assert (found_variance >= 0).all()
    assert (found_variance.sqrt() <= 1.1 * variance.sqrt() + rounding).all()


def test_a_function_that_is_not_finite_nearby_is_linearised():
    mean, variance = carried(torch.log, [torch.tensor([0.1])], [torch.tensor([0.04])])
    assert (mean.item(), variance.item()) == pytest.approx((torch.tensor(0.1).log().item(), 4.0))


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (lambda a: torch.fft.fft(a).real, "fft"),
        (lambda a: torch.linalg.inv(a), "linalg_inv"),
        (lambda a: a.cumprod(0), "cumprod"),
        (lambda a: a if a.sum() > 0 else -a, "Python reads an uncertain value"),
        (lambda a: torch.tensor(a.tolist()), "tolist"),
        (lambda a: a[a > 0], "a mask"),
        (lambda a: F.dropout(a, 0.5), "random numbers in the operator"),
    ],
)
def test_what_has_no_rule_is_named(function, named):
    with pytest.raises(ValueError, match=named):
        carried(function, [torch.randn(3, 3)], [torch.ones(3, 3)])


def test_operators_that_nothing_uncertain_reaches_need_no_rule():
    check(lambda a: a * torch.fft.fft(MATRIX).real.cumprod(0), (4, 3), spread=0.5)
