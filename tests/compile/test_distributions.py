"""Densities, draws, divergences and transforms of Pyro and torch compile and pass the check."""

import pyro.distributions as dist
import pytest
import torch
from compile_helpers import assert_compiles, counts, flags, integers, positive, real, unit
from torch.distributions import biject_to, constraints, kl_divergence, transform_to

INPUTS = real(3), positive(3), positive(3), unit(3), real(3, 3)


def tril(m):
    return m.tril(-1) + m.diagonal().exp().diag_embed()


def definite(m):
    return m @ m.T + torch.eye(3)


# Each takes a real vector, two positive ones, one of probabilities and a real matrix.
ON_REALS = {
    "Normal": lambda r, a, b, p, m: dist.Normal(r, a),
    "Independent": lambda r, a, b, p, m: dist.Normal(r, 0.5).expand([2, 3]).to_event(1),
    "Cauchy": lambda r, a, b, p, m: dist.Cauchy(r, a),
    "Laplace": lambda r, a, b, p, m: dist.Laplace(r, a),
    "AsymmetricLaplace": lambda r, a, b, p, m: dist.AsymmetricLaplace(r, a, b),
    "SoftLaplace": lambda r, a, b, p, m: dist.SoftLaplace(r, a),
    "StudentT": lambda r, a, b, p, m: dist.StudentT(b + 2, r, a),
    "Gumbel": lambda r, a, b, p, m: dist.Gumbel(r, a),
    "Logistic": lambda r, a, b, p, m: dist.Logistic(r, a),
    "Uniform": lambda r, a, b, p, m: dist.Uniform(-5 - a, 5 + b),
    "MultivariateNormal by factor": lambda r, a, b, p, m: dist.MultivariateNormal(
        r, scale_tril=tril(m)
    ),
    "MultivariateNormal by covariance": lambda r, a, b, p, m: dist.MultivariateNormal(
        r, definite(m)
    ),
    "MultivariateNormal by precision": lambda r, a, b, p, m: dist.MultivariateNormal(
        r, precision_matrix=definite(m)
    ),
    "LowRankMultivariateNormal": lambda r, a, b, p, m: dist.LowRankMultivariateNormal(
        r, m[:, :2], a
    ),
    "MultivariateStudentT": lambda r, a, b, p, m: dist.MultivariateStudentT(a[0] + 2, r, tril(m)),
}
ON_POSITIVES = {
    "LogNormal": lambda r, a, b, p, m: dist.LogNormal(r, a),
    "HalfNormal": lambda r, a, b, p, m: dist.HalfNormal(a),
    "HalfCauchy": lambda r, a, b, p, m: dist.HalfCauchy(a),
    "Gamma": lambda r, a, b, p, m: dist.Gamma(a, b),
    "InverseGamma": lambda r, a, b, p, m: dist.InverseGamma(a + 2, b),
    "Chi2": lambda r, a, b, p, m: dist.Chi2(a),
    "Exponential": lambda r, a, b, p, m: dist.Exponential(a),
    "Weibull": lambda r, a, b, p, m: dist.Weibull(a, b),
    "Pareto": lambda r, a, b, p, m: dist.Pareto(p / 10, a + 1),
    "FisherSnedecor": lambda r, a, b, p, m: dist.FisherSnedecor(a + 2, b + 4),
    "Kumaraswamy": lambda r, a, b, p, m: dist.Kumaraswamy(a, b),
    "RelaxedBernoulli": lambda r, a, b, p, m: dist.RelaxedBernoulli(a + 1, logits=r),
}
REPARAMETERISED = ON_REALS | ON_POSITIVES
OTHER_DENSITIES = {
    "Beta": (lambda r, a, b, p, m, x: dist.Beta(a, b).log_prob(x), unit(2, 3)),
    "Dirichlet": (lambda r, a, b, p, m, x: dist.Dirichlet(a).log_prob(x.softmax(-1)), real(2, 3)),
    "VonMises": (lambda r, a, b, p, m, x: dist.VonMises(r, 3 * a).log_prob(x), real(2, 3)),
    "LKJCholesky": (
        lambda r, a, b, p, m, x: dist.LKJCholesky(3, a[0]).log_prob(
            biject_to(constraints.corr_cholesky)(x)
        ),
        real(2, 3),
    ),
    "Wishart": (
        lambda r, a, b, p, m, x: dist.Wishart(torch.tensor(5.0), definite(m)).log_prob(definite(x)),
        real(3, 3),
    ),
    "Bernoulli": (
        lambda r, a, b, p, m, x: [
            dist.Bernoulli(p).log_prob(x),
            dist.Bernoulli(logits=r).log_prob(x),
        ],
        counts(2, 4, 3),
    ),
    "Categorical": (
        lambda r, a, b, p, m, x: [
            dist.Categorical(p).log_prob(x),
            dist.Categorical(logits=m).log_prob(x),
            dist.OneHotCategorical(logits=r).log_prob(torch.eye(3)[x]),
            dist.OrderedLogistic(r, a.cumsum(0)).log_prob(x),
        ],
        integers(3, 4, 3),
    ),
    "Binomial": (
        lambda r, a, b, p, m, x: [
            dist.Binomial(5, p).log_prob(x),
            dist.Binomial(x + 1, logits=r).log_prob(x),
            dist.BetaBinomial(a, b, 5).log_prob(x),
        ],
        counts(6, 4, 3),
    ),
    "Multinomial": (
        lambda r, a, b, p, m, x: [
            dist.Multinomial(9, logits=r).log_prob(x),
            dist.DirichletMultinomial(a, 9).log_prob(x),
        ],
        counts(4, 4, 3),
    ),
    "Poisson": (
        lambda r, a, b, p, m, x: [
            dist.Poisson(a).log_prob(x),
            dist.GammaPoisson(a, b).log_prob(x),
            dist.ZeroInflatedPoisson(a, gate=p).log_prob(x),
            dist.ZeroInflatedPoisson(a, gate_logits=r).log_prob(x),
        ],
        counts(3, 4, 3),
    ),
    "NegativeBinomial": (
        lambda r, a, b, p, m, x: [
            dist.NegativeBinomial(a, p).log_prob(x),
            dist.NegativeBinomial(a, logits=r).log_prob(x),
            dist.ZeroInflatedNegativeBinomial(a, logits=r, gate=p).log_prob(x),
            dist.Geometric(p).log_prob(x),
            dist.Geometric(logits=r).log_prob(x),
        ],
        counts(3, 4, 3),
    ),
    "MixtureSameFamily": (
        lambda r, a, b, p, m, x: dist.MixtureSameFamily(
            dist.Categorical(p), dist.Normal(r, a)
        ).log_prob(x),
        real(4),
    ),
    "Delta": (lambda r, a, b, p, m, x: dist.Delta(x, r).log_prob(x), real(3)),
    "masked": (
        lambda r, a, b, p, m, x: [
            dist.Normal(r, a).mask(x).log_prob(m),
            dist.Normal(r, a).mask(False).log_prob(m),
            dist.MaskedMixture(x, dist.Normal(r, a), dist.Laplace(r, b)).log_prob(m),
            dist.util.scale_and_mask(m, 2.0, x),
        ],
        flags(3, 3),
    ),
}


@pytest.mark.parametrize("name", REPARAMETERISED)
def test_density_and_draws(name):
    def density_and_draws(x, *parameters):
        distribution = REPARAMETERISED[name](*parameters)
        return distribution.log_prob(x), distribution.rsample((2,))

    assert_compiles(density_and_draws, (real if name in ON_REALS else unit)(2, 3), *INPUTS)


@pytest.mark.parametrize("name", OTHER_DENSITIES)
def test_density(name):
    density, value = OTHER_DENSITIES[name]
    assert_compiles(density, *INPUTS, value)


DIVERGENT = REPARAMETERISED | {
    "Beta": lambda r, a, b, p, m: dist.Beta(a, b),
    "Dirichlet": lambda r, a, b, p, m: dist.Dirichlet(a),
    "Bernoulli": lambda r, a, b, p, m: dist.Bernoulli(p),
    "Categorical": lambda r, a, b, p, m: dist.Categorical(logits=m),
    "Poisson": lambda r, a, b, p, m: dist.Poisson(a),
    "Geometric": lambda r, a, b, p, m: dist.Geometric(p),
}
FULL, LOW_RANK = "MultivariateNormal by factor", "LowRankMultivariateNormal"


def with_themselves(names):
    return [(name, name) for name in names.split()]


@pytest.mark.parametrize(
    "pairs",
    [
        with_themselves("Normal Independent Laplace Cauchy Gumbel LogNormal HalfNormal"),
        with_themselves("Gamma InverseGamma Exponential Beta Dirichlet"),
        with_themselves("Bernoulli Categorical Poisson Geometric"),
        [("Normal", "Laplace"), ("Laplace", "Normal"), ("Gamma", "Exponential")],
        [("Uniform", "Normal"), ("Beta", "Gamma"), ("Exponential", "Gamma")],
        [(FULL, FULL), (FULL, LOW_RANK), (LOW_RANK, FULL), (LOW_RANK, LOW_RANK)],
    ],
    ids=lambda pairs: pairs[0][0],
)
def test_divergences(pairs):
    def divergences(*parameters):
        first, second = parameters[: len(INPUTS)], parameters[len(INPUTS) :]
        return [kl_divergence(DIVERGENT[p](*first), DIVERGENT[q](*second)) for p, q in pairs]

    assert_compiles(divergences, *INPUTS, *INPUTS)


CONSTRAINTS = {
    "real": constraints.real_vector,
    "positive": constraints.positive,
    "greater_than": constraints.greater_than(2.0),
    "less_than": constraints.less_than(torch.tensor([1.0, 2.0, 3.0])),
    "unit_interval": constraints.unit_interval,
    "interval": constraints.interval(-1.0, 3.0),
    "simplex": constraints.simplex,
    "corr_cholesky": constraints.corr_cholesky,
    "corr_matrix": dist.constraints.corr_matrix,
    "ordered_vector": dist.constraints.ordered_vector,
    "positive_ordered_vector": dist.constraints.positive_ordered_vector,
    "softplus_positive": dist.constraints.softplus_positive,
    "lower_cholesky": constraints.lower_cholesky,
    "softplus_lower_cholesky": dist.constraints.softplus_lower_cholesky,
    "unit_lower_cholesky": dist.constraints.unit_lower_cholesky,
    "positive_definite": constraints.positive_definite,
    "sphere": dist.constraints.sphere,
}
WITHOUT_BIJECTION = {name for name in CONSTRAINTS if "lower" in name} | {
    "positive_definite",
    "sphere",
}


@pytest.mark.parametrize("name", CONSTRAINTS)
def test_constraints(name):
    def there_and_back(x):
        results = [transform_to(CONSTRAINTS[name])(x)]
        if name not in WITHOUT_BIJECTION:
            bijection = biject_to(CONSTRAINTS[name])
            y = bijection(x)
            results += [y, bijection.log_abs_det_jacobian(x, y), bijection.inv(y.clone())]
        return results

    assert_compiles(there_and_back, unit(3, 3))


@pytest.mark.parametrize(
    "name",
    [
        *("affine_coupling", "affine_autoregressive", "spline", "spline_coupling"),
        *("planar", "radial", "householder", "block_autoregressive"),
    ],
)
def test_flows(name):
    torch.manual_seed(0)
    flow = getattr(dist.transforms, name)(3)
    weights = list(flow.parameters())

    def draw_with_density(loc):
        distribution = dist.TransformedDistribution(dist.Normal(loc, 1).to_event(1), [flow])
        draw = distribution.rsample((2,))
        return draw, distribution.log_prob(draw)

    assert_compiles(draw_with_density, real(3), closes_over=weights)
