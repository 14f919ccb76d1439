"""What NUTS does for networks, and for runs that are cut short."""

import os
import signal
import time

import pyro
import pyro.distributions as dist
import pytest
import torch
from cases import Linear, mlp, regression

import pyro_bnn as bnn
from pyro_bnn import capacity
from pyro_bnn.inference import chains, starts
from pyro_bnn.model.dataset import load_dataset
from pyro_bnn.model.parameters import Parameters

pytestmark = pytest.mark.filterwarnings("ignore:nuts. NOT CONVERGED")


def two_layers(x, y=None):
    scale = pyro.sample("scale", dist.LogNormal(0.0, 0.7))
    first = pyro.sample("first", dist.Normal(0.2, scale).expand([1, 3]).to_event(2))
    second = pyro.sample("second", dist.Normal(0.0, 1.0).expand([3]).to_event(1))
    with pyro.plate("data", len(x)):
        pyro.sample("y", dist.Normal((x @ first).tanh() @ second, 1.0), obs=y)


def test_non_centred_weights_follow_the_posterior_of_importance_sampling():
    x = torch.linspace(-1, 1, 12)[:, None]
    y = 1.5 * (4 * x[:, 0]).tanh()
    scale = (0.7 * torch.randn(300_000)).exp()
    first, second = 0.2 + scale[:, None, None] * torch.randn(300_000, 1, 3), torch.randn(300_000, 3)
    means = ((x @ first).tanh() @ second[..., None])[..., 0]
    weights = dist.Normal(means, 1.0).log_prob(y).sum(1).softmax(0)
    draws = bnn.nuts(two_layers, x, y, target_accept=0.9, seed=0).sample(4000)
    assert draws["scale"].log().mean() == pytest.approx(float(weights @ scale.log()), abs=0.06)
    expected = float(weights @ first.abs().log().mean((1, 2)))
    assert draws["first"].abs().log().mean() == pytest.approx(expected, abs=0.08)


def network_sites(model, x, y):
    dataset, parameters = load_dataset(model, x, y, Parameters(), 0)
    with parameters.running(0):
        return starts.network_sites(dataset.description)


def test_only_a_networks_weights_under_a_latent_scale_are_non_centred():
    x, y = torch.randn(5, 1), torch.randn(5)
    assert network_sites(two_layers, x, y) == {"first": True, "second": False}
    layered = regression(mlp(1, 3, 1), prior=bnn.priors.Hierarchical())
    assert network_sites(layered, x, y) == dict.fromkeys(layered.weight_names, True)
    assert not network_sites(regression(mlp(1, 1), prior=bnn.priors.Hierarchical()), x, y)


def test_a_larger_networks_chains_start_from_fits_of_their_own():
    x = torch.linspace(-2, 2, 60)[:, None]
    y = (2 * x).sin() + 0.05 * torch.randn(60, 1)
    model = bnn.BNN(mlp(1, 70, 1), bnn.likelihoods.Gaussian(0.05), prior=bnn.priors.Normal(1.0))
    options = {"chains": 2, "warmup": 0, "draws": 1, "max_tree_depth": 1, "seed": 0}
    fitted, cold = (bnn.nuts(model, x, y, init=init, **options) for init in (None, "prior"))
    errors = [[(f(x) - y).std() for f in fit.functions(2, seed=0)] for fit in (fitted, cold)]
    assert max(errors[0]) < 0.08 < 0.4 < min(errors[1])
    assert errors[0][0] != errors[0][1]
    with pytest.raises(ValueError, match="init must be 'svi', 'prior'"):
        bnn.nuts(model, x, y, init="vi")


def test_the_mass_matrix_is_the_geometric_mean_of_marginal_and_conditional_variances(monkeypatch):
    case, seen, run = Linear.simulate(inputs=3), [], chains.Chains.run
    case.x[:, 1] = 10 * case.x[:, 0] + case.x[:, 1]
    monkeypatch.setattr(chains.Chains, "run", lambda self, *a: (seen.append(self), run(self, *a)))
    bnn.nuts(case.model, case.x, case.y, chains=1, warmup=3000, draws=10, seed=0)
    found = seen[0].chains[0].reached.state.kernel.adapt_state.inverse_mass_matrix
    expected = (case.covariance.diag() / case.covariance.inverse().diag()).sqrt()
    assert found.tolist() == pytest.approx(expected.tolist(), rel=0.25)


def run(**options):
    torch.manual_seed(0)
    case = Linear.simulate()
    options = {"chains": 2, "warmup": 100, "draws": 400, "seed": 3} | options
    return bnn.nuts(case.model, case.x, case.y, **options)


def interrupted(step, **options):
    """Ctrl-C arrives once a chain has passed `step`, and the chains then idle."""
    advance, sent = chains._Chain.advance, []

    def pressing(self, most):
        if self.reached.step < step:
            advance(self, min(most, 20))
        elif not sent:
            sent.append(time.monotonic())
            os.kill(os.getpid(), signal.SIGINT)
        else:
            assert time.monotonic() < sent[0] + 30, "Ctrl-C was lost"
            time.sleep(0.01)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chains._Chain, "advance", pressing)
        with pytest.raises(bnn.Interrupted) as caught:
            run(**options)
    return caught.value


def test_ctrl_c_keeps_the_draws_so_far_and_the_run_resumes_to_the_unbroken_result(tmp_path):
    path, whole = tmp_path / "run", run()
    assert interrupted(30, checkpoint=path).posterior is None
    part = interrupted(200, checkpoint=path).posterior
    count = part.diagnostics.steps - 100
    assert 0 < count < 400
    first = whole.by_chain(whole.sample(800)["w"])[:, :count]
    kept = part.by_chain(part.sample(count * part.chains)["w"])
    assert all(any(map(chain.equal, first)) for chain in kept)
    for _ in range(2):  # The second call finds it finished.
        resumed = run(checkpoint=path, seed=None)
        assert resumed.sample(800)["w"].equal(whole.sample(800)["w"])
        assert resumed.diagnostics.r_hat == whole.diagnostics.r_hat
    with pytest.raises(ValueError, match="another run: it has warmup=100, not 50"):
        run(checkpoint=path, warmup=50)


def test_ctrl_c_is_not_lost_inside_a_finaliser(monkeypatch, tmp_path):
    class Pressing:
        def __del__(self):
            signal.raise_signal(signal.SIGINT)

    saved, pressed = chains.Chains.saved, []

    def saving(self):
        if not pressed:
            pressed.append(bool(Pressing()))
        return saved(self)

    monkeypatch.setattr(chains.Chains, "saved", saving)
    with pytest.raises(bnn.Interrupted):
        run(checkpoint=tmp_path / "run")


def test_a_sparse_product_is_no_obstacle():
    def model(y):
        w = pyro.sample("w", dist.Normal(0.0, 1.0).expand([3, 1]).to_event(2))
        pyro.sample("y", dist.Normal(torch.eye(3).to_sparse() @ w, 1.0).to_event(2), obs=y)

    assert network_sites(model, None, torch.ones(3, 1)) == {}


def test_jobs_beyond_the_memory_are_refused_at_once(monkeypatch):
    monkeypatch.setattr(capacity, "capacity", lambda device: 1e6)
    model, x, y = regression(mlp(2, 200, 1)), torch.randn(1000, 2), torch.randn(1000)
    with pytest.raises(ValueError, match="NUTS with 4,000 draws of 801 values needs"):
        bnn.nuts(model, x, y)
    with pytest.raises(ValueError, match=r"a step on 1,000 rows needs .* batch_size="):
        bnn.svi(model, bnn.guides.MeanField(model), x, y)
    with pytest.raises(ValueError, match="Collapsed on 20 rows of 201 features needs"):
        bnn.svi(model, bnn.guides.Collapsed(model), x[:20], y[:20])


def test_ctrl_c_while_a_run_is_set_up_raises_interrupted():
    def model():
        raise KeyboardInterrupt

    with pytest.raises(bnn.Interrupted, match="before its first step"):
        bnn.nuts(model)


def test_a_warning_points_at_the_users_call():
    with pytest.warns(RuntimeWarning, match="nuts") as caught:
        run(draws=10)
    assert {warning.filename for warning in caught} == {__file__}
