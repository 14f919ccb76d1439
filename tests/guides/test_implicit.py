from functools import partial

import pyro
import pyro.distributions as dist
import pytest
import torch
from cases import Linear, mlp, quick_fit
from hypothesis import given
from hypothesis import strategies as st
from pyro.infer import Trace_ELBO

import pyro_bnn as bnn
from pyro_bnn.guides import Implicit
from pyro_bnn.guides.implicit import information
from pyro_bnn.guides.implicit.bound import Evidence, log_ratio_bound
from pyro_bnn.guides.implicit.heads import DenseHead, MatrixHead
from pyro_bnn.guides.implicit.trunk import Trunk


def bent_trunk(latent):
    trunk = Trunk(latent, 6).double()
    for parameter in trunk.parameters():
        parameter.data += 0.7 * torch.randn_like(parameter)
    return trunk.requires_grad_(False)


@given(st.integers(1, 5), st.integers(0, 999))
def test_the_trunks_jacobian_is_autograds_and_never_folds(latent, seed):
    torch.manual_seed(seed)
    trunk, z = bent_trunk(latent), torch.randn(latent).double()
    jacobian = trunk.with_jacobian(z)[1]
    torch.testing.assert_close(jacobian.T, torch.func.jacrev(lambda z: trunk(z)[0])(z))
    assert torch.linalg.svdvals(jacobian).min() > 1 - 1e-9


@given(st.lists(st.integers(1, 6), min_size=1, max_size=4), st.integers(1, 10), st.booleans())
def test_a_heads_products_are_those_of_its_matrix(shape, features, dense):
    scale = torch.rand(shape).double() + 0.5
    head = MatrixHead(scale.shape, features, 0.1)
    head = (DenseHead(torch.randn(scale.numel(), features), scale, 1.0) if dense else head).double()
    identity, values = torch.eye(features).double(), torch.randn_like(scale)
    transposed = head(identity, scale).flatten(1)
    torch.testing.assert_close(head.adjoint(values, scale), transposed @ values.flatten())
    torch.testing.assert_close(head.gram(scale)(identity), transposed @ transposed.T)


def test_the_matrix_free_forms_agree_with_the_singular_values():
    jacobian = (torch.randn(60, 30) * torch.logspace(-0.5, 1.5, 30)).double().requires_grad_()
    logs = torch.linalg.svdvals(jacobian).square().log1p() / 2

    def product(v):
        return v + jacobian @ v @ jacobian

    def with_gradient(value):
        return value.item(), torch.autograd.grad(value, jacobian, retain_graph=True)[0]

    like = jacobian[0].detach()
    value, gradient = with_gradient(information.by_smallest(product, like))
    expected = with_gradient(30 * logs.min())
    assert value == pytest.approx(expected[0], rel=1e-3)
    assert (gradient - expected[1]).norm() < 0.02 * expected[1].norm()
    probes = [with_gradient(information.by_probe(product, like)) for _ in range(150)]
    estimate, expected = (
        bnn.Estimate.of_mean(torch.tensor([p[0] for p in probes])),
        with_gradient(logs.sum()),
    )
    assert abs(estimate.value - expected[0]) < 4 * estimate.stderr < 1
    mean = torch.stack([p[1] for p in probes]).mean(0)
    assert (mean * expected[1]).sum() / expected[1].square().sum() == pytest.approx(1, abs=0.1)


def test_the_bound_lies_just_above_the_density_by_quadrature():
    trunk, head = bent_trunk(2), 3 * torch.randn(4, 2).double()
    axis = torch.linspace(-6, 6, 500).double()
    grid = torch.cartesian_prod(axis, axis)
    centres, prior = trunk(grid)[0] @ head.T, (-grid.square().sum(1) / 2).log_softmax(0)
    excess = []
    for z in torch.randn(60, 2).double():
        features, noise = trunk(z)[0], torch.randn(4).double()
        distances = (head @ features + noise - centres).square().sum(1)
        exact = (prior - distances / 2).logsumexp(0) + noise @ noise / 2
        excess.append(
            log_ratio_bound(Evidence(trunk, head.T @ head, features, noise @ head), z) - exact
        )
    estimate = bnn.Estimate.of_mean(torch.stack(excess))
    assert -3 * estimate.stderr < estimate.value < 0.1


def test_it_recovers_a_normal_posterior_in_30_dimensions():
    case = Linear.simulate(100, 30)
    fit = bnn.svi(case.model, Implicit(case.model), case.x, case.y, steps=4000, particles=4, seed=0)
    covariance = fit.sample(20_000, seed=0)["w"].double().T.cov()
    assert (covariance - case.covariance).norm() < 0.1 * case.covariance.norm()
    table = bnn.compare({"implicit": fit}, draws=200, seed=0).table.loc["implicit"]
    assert -0.1 < table["free_energy"] - case.free_energy < 1
    assert abs(table["training_objective"] - case.free_energy) < 4 * table["training_objective_se"]


def test_it_keeps_both_modes_of_the_two_weight_model():
    problem = bnn.singular.two_weight(a=1.0, b=2.0)
    x, y = problem.data(200, seed=0)
    fit = bnn.svi(problem.model, Implicit(problem.model), x, y, seed=0)
    assert 0.25 < (fit.sample(2000, seed=0)["a"] > 0).float().mean() < 0.75
    gap = fit.free_energy(draws=1000, seed=0).value - bnn.singular.two_weight_free_energy(x, y)
    assert -0.1 < gap < 0.5


@pytest.mark.parametrize("family", [Implicit, bnn.guides.Flow])
def test_it_matches_a_correlated_pair_under_several_seeds(family):
    x = torch.randn(30, 1) + 0.3 * torch.randn(30, 2)
    case = Linear(x, x.sum(1) + 0.5 * torch.randn(30))
    for seed in range(3):
        fit = bnn.svi(case.model, family(case.model), case.x, case.y, seed=seed)
        case.assert_recovered(fit.sample(4000, seed=0)["w"])


@pytest.mark.parametrize("log_det", ["probe", "smallest"])
def test_it_trains_matrix_free(log_det):
    case = Linear.simulate(orthogonal=True)
    guide = Implicit(case.model, log_det=log_det, width=2, init_loc={"w": case.mean})
    fit = bnn.svi(case.model, guide, case.x, case.y, steps=200, particles=1, lr=0.03, seed=0)
    assert -0.1 < fit.free_energy(draws=200, seed=0).value - case.free_energy < 0.5


def test_the_generator_is_chosen_by_size():
    x, y = torch.randn(20, 400), torch.randn(20, 1)
    model = bnn.BNN(mlp(400, 400, 1), bnn.likelihoods.Gaussian())
    fit = quick_fit(model, x, y, Implicit(model), engine="compiled")
    guide = fit.guide
    assert [type(head) for head in guide.heads] == [MatrixHead, *[DenseHead] * 4]
    assert sum(p.numel() for p in guide.parameters()) < 2.2 * 400**2
    assert (guide.latent, guide.log_det) == (16, "exact")
    estimate, linearised = fit.free_energy(draws=20), fit.training_objective(draws=20)
    assert abs(estimate.value - linearised.value) < 5 * (estimate.stderr + linearised.stderr)
    assert quick_fit(model, x, y, Implicit(model, latent=300), steps=1).guide.log_det == "probe"


def test_it_is_an_inner_guide_and_takes_pyros_vectorised_particles():
    problem = bnn.singular.tanh(2)
    x, y = problem.data(30, seed=0)
    collapsed = bnn.guides.Collapsed(problem.model, inner=partial(Implicit, width=2))
    assert quick_fit(problem.model, x, y, collapsed, particles=1).free_energy(draws=20).stderr < 2

    def model():
        pyro.sample("a", dist.Normal(pyro.sample("b", dist.Normal(0.0, 1.0)), 1.0))

    guide = Implicit(model)
    guide()
    together = Trace_ELBO(4000, max_plate_nesting=0, vectorize_particles=True).loss(model, guide)
    assert together == pytest.approx(Trace_ELBO(200).loss(model, guide), abs=0.3)


def test_asking_for_a_density_is_a_clear_error():
    case = Linear.simulate()
    guide, values = (
        quick_fit(case.model, case.x, case.y, Implicit(case.model), particles=1).guide,
        {"w": torch.zeros(3)},
    )
    for ask in (partial(guide.log_prob, values), pyro.condition(guide, values)):
        with pytest.raises(NotImplementedError, match="has no density"):
            ask()
