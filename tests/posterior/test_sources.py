import arviz_stats
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from cases import Linear, mlp, quick_fit
from pyro.infer import SVI, Predictive, Trace_ELBO, autoguide
from torch import nn

import pyro_bnn as bnn


def test_the_prior_predicts_with_the_priors_variance():
    case = Linear.simulate(rows=5)
    prior = bnn.prior(case.model, case.x)
    prediction = prior.predict(case.x, draws=20_000, seed=0)
    torch.testing.assert_close(prediction.epistemic, case.x.square().sum(1), rtol=0.05, atol=0)
    assert list(prior.sample(2)) == ["w"]
    assert prior.to_arviz(draws=4).prior_predictive["y"].shape == (1, 4, 5)


def hand_written(x, y=None):
    pyro.sample("w", dist.Normal(pyro.param("loc", torch.zeros(3)), 0.1).to_event(1))


@pytest.mark.parametrize("with_data", [False, True])
@pytest.mark.parametrize("family", [autoguide.AutoNormal, lambda model: hand_written])
def test_from_guide_is_a_snapshot_of_a_stock_fit(family, with_data):
    case = Linear.simulate()
    guide = family(case.model)
    stock = SVI(case.model, guide, pyro.optim.Adam({"lr": 0.1}), Trace_ELBO())
    for _ in range(20):
        stock.step(case.x, case.y)
    expected = Predictive(case.model, guide=guide, num_samples=400)(case.x)["w"].mean(0).flatten()
    fit = bnn.from_guide(case.model, guide, data=(case.x, case.y) if with_data else None)
    for _ in range(20):
        stock.step(case.x, -case.y)
    pyro.clear_param_store()
    torch.testing.assert_close(fit.predict(torch.eye(3), seed=0).mean, expected, atol=0.06, rtol=0)
    if not with_data:
        with pytest.raises(ValueError, match="data="):
            fit.free_energy()


def test_an_exact_guide_has_the_exact_free_energy():
    case = Linear.simulate()
    estimate = case.exact_posterior().free_energy(seed=0)
    assert estimate.value == pytest.approx(case.free_energy, abs=1e-3)
    assert estimate.stderr < 1e-3


def test_a_point_mass_and_bare_draws_have_no_free_energy():
    case = Linear.simulate()
    point = quick_fit(
        case.model, case.x, case.y, autoguide.AutoDelta(case.model), engine="compiled"
    )
    draws = bnn.from_draws(case.model, point.sample(3), data=(case.x, case.y))
    for fit in (point, draws):
        with pytest.raises(ValueError, match="no density"):
            fit.free_energy()


@pytest.mark.parametrize(
    ("draws", "message"),
    [
        ({"v": torch.zeros(4, 3)}, "no draws of the site 'w'"),
        ({"w": torch.zeros(4, 2)}, r"shape \(3,\).*\(2,\)"),
        ({"w": torch.zeros(4, 3), "v": torch.zeros(5)}, "same number of draws"),
    ],
)
@pytest.mark.parametrize("with_data", [False, True])
def test_draws_that_do_not_fit_the_model_are_refused(draws, message, with_data):
    case = Linear.simulate()
    with pytest.raises(ValueError, match=message):
        bnn.from_draws(case.model, draws, data=(case.x, case.y) if with_data else None).predict(
            case.x
        )


def test_fewer_draws_take_their_share_from_each_chain():
    case = Linear.simulate(inputs=1)
    fit = bnn.from_draws(case.model, {"w": torch.arange(100.0)[:, None]}, chains=4)
    assert (fit.sample(20)["w"] // 25).flatten().tolist() == sorted([0, 1, 2, 3] * 5)
    assert fit.sample(100)["w"].flatten().tolist() == list(range(100))


@pytest.mark.filterwarnings("ignore:nuts. NOT CONVERGED")
def test_a_two_chain_classifier_exports_its_pointwise_log_likelihood():
    x, y = torch.randn(50, 2), torch.randint(3, (50,))
    model = bnn.BNN(nn.Linear(2, 3), bnn.likelihoods.Categorical())
    tree = bnn.nuts(model, x, y, chains=2, warmup=150, draws=200, seed=0).to_arviz(seed=0)
    weight, bias = (torch.tensor(tree.posterior[name].values) for name in ("weight", "bias"))
    by_hand = (x @ weight.mT + bias[..., None, :]).log_softmax(-1)[..., range(50), y]
    assert tree.log_likelihood["y"].dims == ("chain", "draw", "data")
    np.testing.assert_allclose(tree.log_likelihood["y"], by_hand, atol=1e-5)
    assert arviz_stats.loo(tree).elpd == pytest.approx(-50 * np.log(3), abs=8)
    assert {"diverging", "energy", "tree_depth", "step_size"} <= set(tree.sample_stats)
    assert tree.posterior_predictive["y"].shape == (2, 200, 50)
    assert tree.prior_predictive["y"].shape == (1, 400, 50)
    assert tree.prior["bias"].std() == pytest.approx(1, abs=0.1)
    assert tree.attrs["approximate"] == 0


def test_a_minibatch_fit_exports_every_row_with_no_factor():
    case = Linear.simulate()
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(case.x, case.y), 7, True)
    tree = quick_fit(case.model, loader).to_arviz(draws=300, seed=0)
    means = torch.tensor(tree.posterior["w"].values) @ case.x.T
    by_hand = dist.Normal(means, 0.5).log_prob(case.y)
    np.testing.assert_allclose(tree.log_likelihood["y"], by_hand, rtol=1e-4)
    assert (tree.posterior_predictive["y"] - means.numpy()).std() == pytest.approx(0.5, abs=0.02)
    weight = by_hand.sum(-1) + dist.Normal(0, 1).log_prob(
        torch.tensor(tree.posterior["w"].values)
    ).sum(-1)
    assert np.corrcoef(tree.sample_stats["log_weight"][0], weight[0])[0, 1] > 0.9


def test_a_posterior_shows_what_it_is():
    model = bnn.BNN(mlp(2, 3, 1), bnn.likelihoods.Gaussian())
    fit = quick_fit(model, torch.randn(5, 2), torch.randn(5))
    assert repr(fit) == "Posterior(svi, 14 latent values, eager)"


def test_a_function_draw_needs_every_latent_site():
    case = Linear.simulate()
    (function,) = bnn.from_draws(case.model, {"v": torch.zeros(4, 3)}).functions(1)
    with pytest.raises(ValueError, match="no draws of the site 'w'"):
        function(case.x)
