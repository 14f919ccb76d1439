import numpy as np
import torch
from arviz_stats.base import array_stats
from hypothesis import given, settings
from hypothesis import strategies as st

from pyro_bnn.diagnostics.loo import importance_k, psis_loo


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(100, 1500), st.floats(0.1, 8), st.booleans())
def test_smoothing_agrees_with_arviz(draws, spread, corrected):
    rng = np.random.default_rng(draws)
    log_likelihood = -spread * rng.normal(size=(4, 1, draws)) ** 2
    log_ratios = rng.normal(size=draws) * corrected
    log_q = np.broadcast_to(log_ratios, log_likelihood.shape)
    expected = array_stats.loo_approximate_posterior(log_likelihood, 0 * log_q, log_q)[:2]
    found = psis_loo(torch.from_numpy(log_likelihood[:, 0]), log_ratios if corrected else None)
    np.testing.assert_allclose(found, expected, rtol=1e-7, atol=1e-9)


def test_a_weight_that_drowns_the_rest_has_no_finite_tail():
    assert importance_k(1000.0 * np.arange(200)) == np.inf
