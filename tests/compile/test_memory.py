"""Views, in-place writes and the ways to stop a gradient, against torch."""

import pytest
import torch
from compile_helpers import assert_matches_torch, real
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn


def filled_by_columns(x):
    out = torch.empty(3, 2)
    out[:, 0] = x[0].sin()
    out[:, 1] = 2.0
    out[1:] += x[1:, :2]
    out[out > 2] = 0
    return out


def view_taken_before_the_write(x):
    y = x.t() * 2
    diagonal, rows = y.diagonal(), y.unfold(0, 2, 1)
    y.mul_(x)
    diagonal.exp_()
    return y, diagonal, rows


def changed_in_shape(x):
    y = x + 1
    flat = y.view(-1)
    y.t_().unsqueeze_(0)
    y[0, 1].mul_(3)
    return y, flat


def decomposed_in_place(x):
    y = x + 1
    y[0].addcmul_(x[1], x[2], value=2)
    y[1].lerp_(x[0].double().float(), 0.3)
    y[2].add_(x[0].double())
    return y


def written_twice_from_a_literal(x):
    y = torch.tensor([1.0, 2.0, 3.0])
    y += x[0]
    y[0] *= 2
    return y


def integers_through_views(x):
    order = torch.zeros(3, dtype=torch.long)
    order[1:] = x.argmax(1)[1:]
    return x[order]


def computed_without_gradient(x):
    with torch.no_grad():
        scale, row = x.exp(), x[0]
    with torch.inference_mode():
        shift = x @ x.t().contiguous()
    return x * scale + row + shift.clone()


def written_without_gradient(x):
    y, z = 2 * x, 3 * x
    with torch.no_grad():
        y.clamp_(min=0)
        z[:, 0] = x[1]
    return y * x, z * x


def written_through_data(x):
    y = 2 * x
    y.data[0] += x[1].detach()
    return y * x.data


def detached_alias_stays_detached(x):
    y = 2 * x
    alias = y.detach()
    y += x.sin()
    return alias * x


def detached_alias_gains_a_gradient(x):
    y = 2 * x
    alias = y.detach()
    alias[0] = x[1].cos()
    return y, alias


def detached_in_place(x):
    y = 2 * x
    return y.detach_() * x


def wrapped_as_a_parameter(x):
    y = 2 * x
    parameter = nn.Parameter(y, requires_grad=False)
    y += 1
    return parameter * x


@pytest.mark.parametrize(
    "function",
    [
        filled_by_columns,
        view_taken_before_the_write,
        changed_in_shape,
        decomposed_in_place,
        written_twice_from_a_literal,
        integers_through_views,
        computed_without_gradient,
        written_without_gradient,
        written_through_data,
        detached_alias_stays_detached,
        detached_alias_gains_a_gradient,
        detached_in_place,
        wrapped_as_a_parameter,
    ],
)
def test_matches_torch(function):
    assert_matches_torch(function, real(3, 3))


def test_an_input_may_be_a_strided_part_of_a_larger_tensor():
    starts = iter([1, 3])
    assert_matches_torch(
        lambda x: [x.unfold(0, 2, 1), x.t().reshape(-1)],
        lambda: torch.randn(8, 8)[next(starts) :, ::2][:3].t(),
    )


VIEWS = [
    lambda t: t.transpose(0, -1),
    lambda t: t[None],
    lambda t: t[..., ::2],
    lambda t: t[len(t) // 2 :],
    lambda t: t[-1] if t.ndim > 1 else t,
    lambda t: t.diagonal() if t.ndim > 1 else t,
    lambda t: t.reshape(-1),
    lambda t: t.detach(),
    lambda t: t.clone(),
]
WRITES = [
    lambda t, s: t.mul_(-1.5),
    lambda t, s: t.add_(s),
    lambda t, s: t.copy_(s),
    lambda t, s: t.zero_(),
    lambda t, s: t.masked_fill_(t > 0, 0.5),
    lambda t, s: t.sub_(t.flip(0)),
    torch.no_grad()(lambda t, s: t.add_(s)),
]
STEPS = st.tuples(st.integers(0, 9), st.sampled_from(VIEWS), st.none() | st.sampled_from(WRITES))


@settings(derandomize=True, deadline=None, max_examples=25, database=None)
@given(st.lists(STEPS, min_size=4, max_size=10))
def test_any_sequence_of_views_and_writes(steps):
    def program(x, sources):
        tensors = [2 * x]
        for (choice, view, write), source in zip(steps, sources, strict=False):
            tensors.append(view(tensors[choice % len(tensors)]))
            if write is not None:
                write(tensors[-1], source)
        return tensors

    assert_matches_torch(program, real(2, 3, 4), real(10))
