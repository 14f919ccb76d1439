import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from cases import Linear, quick_fit

import pyro_bnn as bnn
from pyro_bnn.posterior.exact import from_log_weights

SHORT = {"chains": 2, "warmup": 200, "draws": 300, "seed": 0}


def test_linear_regression_has_its_exact_free_energy_and_variational_gaps():
    case = Linear.simulate(inputs=5)
    other = Linear(case.x, case.y, noise=0.6)
    fits = {
        "nuts": bnn.nuts(case.model, case.x, case.y, **SHORT),
        "exact": case.exact_posterior(),
        "mean-field": bnn.svi(case.model, bnn.guides.MeanField(case.model), case.x, case.y, seed=0),
        "other": quick_fit(other.model, case.x, case.y),
    }
    comparison = bnn.compare(fits, seed=0)
    table, precision = comparison.table, case.covariance.inverse()
    error = table.loc["nuts", "free_energy_se"]
    assert abs(table.loc["nuts", "free_energy"] - case.free_energy) < 3 * error < 0.4
    gap = (precision.diag().log().sum() - precision.logdet()).item() / 2
    assert table["variational_gap"].iloc[:3].tolist() == pytest.approx(
        [0, 0, gap], abs=3 * error + 0.1
    )
    assert "another model" in comparison.notes["other"]["variational_gap"]
    assert bnn.compare(fits, anneal=False, draws=100, seed=0).table["variational_gap"].isna().all()


def test_a_constrained_site_has_its_conjugate_evidence():
    def model(counts):
        rate = pyro.sample("rate", dist.Gamma(2.0, 1.0))
        with pyro.plate("data", len(counts)):
            pyro.sample("counts", dist.Poisson(rate), obs=counts)

    counts = torch.poisson(torch.full((50,), 9.0))
    total = counts.sum().item()
    exact = (counts + 1).lgamma().sum().item() - math.lgamma(2 + total) + (2 + total) * math.log(51)
    estimate = bnn.nuts(model, counts, **SHORT).free_energy(draws=4000, seed=0)
    assert not estimate.is_bound
    assert abs(estimate.value - exact) < 3 * estimate.stderr < 0.3


def test_the_error_covers_the_truth_and_wide_runs_give_only_a_bound():
    for spread in (0.3, 1.0):
        estimates = [from_log_weights(w) for w in spread * torch.randn(300, 16) - spread**2 / 2]
        assert sum(abs(e.value) < 2 * e.stderr for e in estimates) > 0.85 * 300
    assert from_log_weights(6 * torch.randn(16)).is_bound
    with_a_straggler = from_log_weights(torch.cat([0.2 * torch.randn(15), torch.tensor([-20.0])]))
    assert not with_a_straggler.is_bound
    assert with_a_straggler.stderr < 0.2


@pytest.mark.parametrize("truth", [{}, {"a": 1.0, "b": 2.0}], ids=["singular", "two modes"])
@pytest.mark.filterwarnings("ignore:.*NOT CONVERGED")
def test_the_two_weight_model_has_its_free_energy_by_quadrature(truth):
    problem = bnn.singular.two_weight(**truth)
    x, y = problem.data(500, seed=0)
    estimate = bnn.nuts(problem.model, x, y, **SHORT).free_energy(seed=0)
    assert estimate.value == pytest.approx(bnn.singular.two_weight_free_energy(x, y), abs=0.1)
