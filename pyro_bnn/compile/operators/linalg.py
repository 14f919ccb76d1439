"""Products, factorisations and solves."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import expm

from .reductions import vector_norm
from .table import operator, operators

# A CPU vectorises the innermost axis. Up to this width, a result with many rows is better stored
# transposed; XLA carries the transposition through the elementwise operators that follow.
NARROW = 64

operators(bmm=jnp.matmul, dot=jnp.dot, linalg_matrix_exp=expm, trace=jnp.trace)


@operator("mm")
def mm(a: Array, b: Array) -> Array:
    if b.shape[1] <= NARROW and a.shape[0] >= max(128, 4 * b.shape[1]):
        return (b.T @ a.T).T
    return a @ b


@operator("mv")
def mv(a: Array, v: Array) -> Array:
    return mm(a, v[:, None])[:, 0]


def _scaled_sum(bias: Array, product: Array, beta: float, alpha: float) -> Array:
    product = product if alpha == 1 else alpha * product
    return product if beta == 0 else product + (bias if beta == 1 else beta * bias)


@operator("addmm")
def addmm(bias: Array, a: Array, b: Array, beta: float = 1, alpha: float = 1) -> Array:
    return _scaled_sum(bias, mm(a, b), beta, alpha)


@operator("addmv", "baddbmm")
def add_product(bias: Array, a: Array, b: Array, beta: float = 1, alpha: float = 1) -> Array:
    return _scaled_sum(bias, a @ b, beta, alpha)


@operator("_trilinear")
def trilinear(a: Array, b: Array, c: Array, *axes: Any) -> Array:
    """The product of three tensors, each given new axes, summed over a fourth list of axes."""
    *added, summed = axes[:4]
    every = range(a.ndim + len(added[0]))
    operands: list[Any] = []
    for x, missing in zip((a, b, c), added, strict=True):
        operands += [x, [axis for axis in every if axis not in missing]]
    return jnp.einsum(*operands, [axis for axis in every if axis not in summed])


@operator("_cdist_forward")
def distances(a: Array, b: Array, p: float, compute_mode: int | None) -> Array:
    return vector_norm(a[..., :, None, :] - b[..., None, :, :], p, -1)


@operator("linalg_cholesky_ex")
def cholesky(x: Array, upper: bool = False, check_errors: bool = False) -> Any:
    factor = jnp.linalg.cholesky(x, upper=upper)
    return factor, jnp.isnan(factor).any((-2, -1))


@operator("linalg_solve_triangular")
def solve_triangular(
    a: Array, b: Array, upper: bool, left: bool = True, unitriangular: bool = False
) -> Array:
    batch = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (jnp.broadcast_to(x, batch + x.shape[-2:]) for x in (a, b))
    return lax.linalg.triangular_solve(
        a, b, left_side=left, lower=not upper, unit_diagonal=unitriangular
    )


@operator("cholesky_solve")
def cholesky_solve(b: Array, factor: Array, upper: bool = False) -> Array:
    lower = factor.mT if upper else factor
    return solve_triangular(lower.mT, solve_triangular(lower, b, upper=False), upper=True)


@operator("cholesky_inverse")
def cholesky_inverse(factor: Array, upper: bool = False) -> Array:
    return cholesky_solve(jnp.eye(factor.shape[-1], dtype=factor.dtype), factor, upper)


@operator("linalg_inv_ex")
def inverse(x: Array, check_errors: bool = False) -> Any:
    return jnp.linalg.inv(x), jnp.zeros(x.shape[:-2])


@operator("_linalg_solve_ex")
def solve(a: Array, b: Array, left: bool = True, check_errors: bool = False) -> Any:
    if not left:
        solution = jnp.linalg.solve(a.mT, b.mT).mT
    elif b.ndim == 1 or b.shape == a.shape[:-1]:
        solution = jnp.linalg.solve(a, b[..., None])[..., 0]
    else:
        solution = jnp.linalg.solve(a, b)
    return [solution]


@operator("_linalg_slogdet")
def slogdet(x: Array) -> Any:
    return tuple(jnp.linalg.slogdet(x))


@operator("_linalg_det")
def det(x: Array) -> Array:
    return jnp.linalg.det(x)
