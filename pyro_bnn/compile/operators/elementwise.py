"""Arithmetic, comparisons, special functions and activations.

Gradients at kinks follow torch, because zero-initialised weights sit exactly on them.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy import special

from .table import operator, operators

_SAME_NAME = (
    "acos acosh asin asinh atan atan2 atanh bitwise_and bitwise_not bitwise_or bitwise_xor ceil "
    "cos cosh exp exp2 expm1 floor floor_divide fmod hypot isinf isnan log log10 log1p log2 "
    "logaddexp logical_and logical_not logical_or logical_xor maximum minimum remainder sign sin "
    "sinh sqrt tan trunc where"
)
operators(**{name: getattr(jnp, name) for name in _SAME_NAME.split()})
operators(
    digamma=special.digamma,
    eq=jnp.equal,
    erf=special.erf,
    erfc=special.erfc,
    erfinv=special.erfinv,
    fmax=lambda x, y: jnp.where((x >= y) | jnp.isnan(y), x, y),
    fmin=lambda x, y: jnp.where((x <= y) | jnp.isnan(y), x, y),
    exp_squared=lambda x: jnp.exp(2.0 * x),
    ge=jnp.greater_equal,
    gt=jnp.greater,
    igamma=special.gammainc,
    igammac=special.gammaincc,
    le=jnp.less_equal,
    lgamma=special.gammaln,
    log_sigmoid_forward=jax.nn.log_sigmoid,
    lt=jnp.less,
    masked_fill=lambda x, mask, value: jnp.where(mask, value, x),
    mish=jax.nn.mish,
    mul=jnp.multiply,
    ne=jnp.not_equal,
    neg=jnp.negative,
    polygamma=special.polygamma,
    reciprocal=lambda x: 1.0 / x,
    relu=jax.nn.relu,
    round=lambda x, decimals=0: jnp.round(x, decimals),
    rsqrt=lambda x: lax.rsqrt(x * 1.0),
    sigmoid=lambda x: jax.nn.sigmoid(x * 1.0),
    silu=jax.nn.silu,
    special_log_ndtr=special.log_ndtr,
    special_ndtri=special.ndtri,
    special_xlog1py=special.xlog1py,
    tanh=jnp.tanh,
    xlogy=special.xlogy,
)


@operator("abs")
def absolute(x: Array) -> Array:
    return x * lax.stop_gradient(jnp.sign(x))


@operator("i0")
def i0(x: Array) -> Array:
    return special.i0(absolute(x))


@operator("add")
def add(x: Array, y: Array, alpha: float = 1) -> Array:
    return x + (y if alpha == 1 else alpha * y)


@operator("sub")
def sub(x: Array, y: Array, alpha: float = 1) -> Array:
    return x - (y if alpha == 1 else alpha * y)


@operator("rsub")
def rsub(x: Array, y: Array, alpha: float = 1) -> Array:
    return sub(y, x, alpha)


@operator("div")
def div(x: Array, y: Array, rounding_mode: str | None = None) -> Array:
    if rounding_mode == "floor":
        return jnp.floor_divide(x, y)
    return jnp.trunc(x / y) if rounding_mode == "trunc" else x / y


@operator("pow")
def power(x: Array, exponent: Any) -> Array:
    if isinstance(exponent, float) and exponent.is_integer():
        return (x * 1.0) ** int(exponent)
    if isinstance(exponent, int | float):
        return jnp.power(x, exponent)
    # The slope of `x ** 0` is zero at zero too.
    return jnp.power(jnp.where((x == 0) & (exponent == 0), 1, x), exponent)


@operator("clamp", "clamp_min")
def clamp(x: Array, min: Any = None, max: Any = None) -> Array:
    if min is not None:
        x = jnp.where(x < min, min, x)
    return x if max is None else jnp.where(x > max, max, x)


@operator("clamp_max")
def clamp_max(x: Array, max: Any) -> Array:
    return clamp(x, None, max)


@operator("hardtanh")
def hardtanh(x: Array, min_val: float = -1, max_val: float = 1) -> Array:
    return jnp.where(x <= min_val, min_val, jnp.where(x >= max_val, max_val, x))


@operator("hardsigmoid")
def hardsigmoid(x: Array) -> Array:
    return hardtanh(x, -3, 3) / 6 + 0.5


@operator("hardswish")
def hardswish(x: Array) -> Array:
    return x * hardsigmoid(x)


@operator("nan_to_num")
def nan_to_num(x: Array, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Array:
    return jnp.nan_to_num(x, nan=nan or 0.0, posinf=posinf, neginf=neginf)


@operator("softplus")
def softplus(x: Array, beta: float = 1, threshold: float = 20) -> Array:
    return jnp.where(x * beta > threshold, x, jax.nn.softplus(x * beta) / beta)


@operator("leaky_relu")
def leaky_relu(x: Array, negative_slope: float = 0.01) -> Array:
    return jnp.where(x > 0, x, x * negative_slope)


@operator("elu")
def elu(x: Array, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Array:
    return scale * jnp.where(x > 0, x, alpha * jnp.expm1(clamp_max(x, 0) * input_scale))


@operator("gelu")
def gelu(x: Array, approximate: str = "none") -> Array:
    return jax.nn.gelu(x, approximate=approximate == "tanh")


@operator("binary_cross_entropy_with_logits")
def binary_cross_entropy_with_logits(
    x: Array, target: Array, weight: Any = None, pos_weight: Any = None, reduction: int = 1
) -> Array:
    positive = target if pos_weight is None else target * pos_weight
    loss = positive * jax.nn.softplus(-x) + (1 - target) * jax.nn.softplus(x)
    if weight is not None:
        loss = loss * weight
    return (loss, loss.mean(), loss.sum())[reduction]


@operator("detach")
def detach(x: Array) -> Array:
    return lax.stop_gradient(x)


@operator("overwrite")
def overwrite(old: Array, new: Array) -> Array:
    """A write that autograd does not see: the new value with the old gradient."""
    finite = jnp.where(jnp.isfinite(old), old, 0)
    return lax.stop_gradient(new) + (finite - lax.stop_gradient(finite))
