"""What the plots show, and what they leave alone."""

import subprocess
import sys

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pyro.distributions as dist
import pytest
import torch
from arviz_base import rcParams as arviz_settings
from matplotlib.text import Text

import pyro_bnn as bnn
from pyro_bnn.posterior.diagnostics import Diagnostics
from pyro_bnn.posterior.variational import GuidePosterior

pytestmark = pytest.mark.filterwarnings("error")

KINDS = ["free_energy", "predictions", "marginals", "pairs", "traces", "calibration", "training"]


def compare(posteriors, **options):
    return bnn.compare(posteriors, **{"seed": 0, "draws": 100} | options)


def texts(figure):
    return [" ".join(text.get_text().split()) for text in figure.findobj(Text)]


def trained(linear):
    """A guide with the history of a fit."""
    guide, steps = linear.guide(widen=1.2), np.arange(1, 1001)
    history = {"step": steps, "loss": 5 + 1e6 / steps**3, "fit": 3 + 0 * steps}
    history |= {"kl": steps * np.nan, "validation": np.where(steps % 250, np.nan, -1 / steps)}
    facts = Diagnostics(method="svi")
    return GuidePosterior(
        linear.model, guide.guide, guide.parameters, guide.dataset, facts, history
    )


def test_save_writes_everything_and_leaves_global_state_alone(make_linear, tmp_path):
    linear = make_linear(columns=1)
    report = compare(
        {r"_$\bad$ 5%": trained(linear), "nuts": linear.nuts()},
        test=linear.test,
        input_names=[r"$\in$"],
        target_name=r"$\frac$",
    )
    before = matplotlib.rcParams.copy(), dict(arviz_settings), plt.get_fignums()
    paths = report.save(tmp_path / "new" / "folder")
    names = [path.name for path in paths]
    assert names == ["table.csv", "table.txt", *(f"{k}.png" for k in KINDS), "report.html"]
    assert set(names) <= set(report.file_names())
    assert paths[1].read_text(encoding="utf-8") == f"{report}\n"
    assert all(plt.imread(path).std() > 0.03 for path in paths[2:-1])
    assert dict.items(before[0]) == dict.items(matplotlib.rcParams)
    assert before[1:] == (dict(arviz_settings), plt.get_fignums())
    assert r"_\$\bad\$ 5%" in texts(report.plot("training"))
    assert {r"\$\in\$", r"\$\frac\$"} <= set(texts(report.plot("predictions")))


def test_the_table_imports_no_plotting_library():
    code = (
        "import sys, pyro_bnn; pyro_bnn.compare;"
        "print([name for name in ('matplotlib.figure', 'arviz_plots') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_an_unconverged_run_is_marked_in_every_plot_that_shows_it(linear):
    posteriors = {"guide": linear.guide(), "nuts": linear.nuts(converged=False)}
    figures = compare(posteriors, test=linear.test).plot()
    assert list(figures) == KINDS[:-1]
    for figure in figures.values():
        assert any("nuts (NOT CONVERGED)" in text for text in texts(figure))


def test_a_fit_keeps_its_colour_where_others_are_missing(linear):
    report = compare({"draws": linear.exact(), "guide": trained(linear)}, test=linear.test)
    curve = report.plot("training").axes[0].lines[0]
    calibration = report.plot("calibration").axes[0].lines
    assert calibration[0].get_color() != calibration[1].get_color() == curve.get_color()


def test_bands_are_the_exact_intervals(make_linear):
    linear = make_linear(columns=1)
    (ax,) = compare({"exact": linear.exact()}, draws=1000).plot("predictions").axes
    noise, function = (torch.tensor(band.get_paths()[0].vertices) for band in ax.collections)
    exact = linear.predictive(noise[:, :1])
    assert (noise[:, 1] - exact.mean).abs() / exact.stddev == pytest.approx(1.645, abs=0.06)
    slopes = (function[:, 1] / function[:, 0] - linear.mean) / linear.covariance[0].sqrt()
    assert slopes.abs() == pytest.approx(1.645, abs=0.2)


@pytest.mark.parametrize("chains", [1, 2])
def test_ranks_show_draws_that_never_mix(linear, chains):
    draws = {"w": linear.draws(100)["w"] + 10 * (torch.arange(100) >= 50)[:, None]}
    figure = compare({"nuts": linear.nuts(False, chains, draws)}).plot("traces")
    heights = [patch.get_data().values.tolist() for patch in figure.axes[1].patches]
    assert np.array(heights) == pytest.approx(np.array([[0] * 5 + [2] * 5, [2] * 5 + [0] * 5]))


def test_marginals_show_named_sites_or_else_invariant_quantities(two_sites):
    def labels(**options):
        report = compare({"fit": two_sites.posterior}, test=two_sites.test, **options)
        return [ax.get_xlabel() for ax in report.plot("marginals").axes]

    assert labels(sites=["w"]) == ["w[0]", "w[1]"]
    scale, *means, _, _ = labels()
    assert scale == "scale"
    assert [label.split(",")[0] for label in means] == ["mean h"] * 3


def test_draws_that_are_mostly_equal_still_have_a_density(linear):
    draws = linear.draws(100)["w"] * (torch.arange(100) < 10)[:, None]
    report = compare({"fit": bnn.from_draws(linear.model, {"w": draws})}, sites=["w"])
    x, density = report.plot("marginals").axes[0].lines[0].get_xydata().T
    assert np.trapezoid(density, x) == pytest.approx(1, abs=0.05)


def test_the_reliability_diagram_by_hand(labels):
    x = torch.tensor([0.25] * 10 + [0.85] * 10)
    y = torch.tensor([1.0] * 4 + [0.0] * 6 + [1.0] * 9 + [0.0])
    report = compare({"fit": labels(dist.Bernoulli, x, y)}, test=(x, y))
    points = report.plot("calibration").axes[0].lines[0].get_xydata()
    assert points == pytest.approx(np.array([[0.25, 0.4], [0.85, 0.9]]), abs=1e-6)
    right, wrong = report.plot("predictions").axes[0].patches
    assert (right.get_data().values.sum(), wrong.get_data().values.sum()) == (15, 5)


@pytest.mark.parametrize("held_out", [True, False])
def test_priors_points_and_posteriors_without_data_are_plotted(make_linear, held_out):
    linear = make_linear(columns=1)
    posteriors = {
        "prior": bnn.prior(linear.model, linear.data[0]),
        "point": linear.guide(widen=0, data=None),
        "draws": bnn.from_draws(linear.model, linear.draws(100), chains=2),
    }
    figures = compare(posteriors, test=linear.test if held_out else None).plot()
    with_rows = {"predictions", "calibration", "pairs"} if held_out else set()
    assert set(figures) == {"marginals", "traces"} | with_rows
    assert set(posteriors) <= set(texts(figures["marginals"]))


def test_a_plot_that_does_not_apply_says_why(linear):
    report = compare({"draws": linear.exact()})
    with pytest.raises(ValueError, match="no posterior has a training history"):
        report.plot("training")
    with pytest.raises(ValueError, match=r"kind must be one of .*'traces'"):
        report.plot("trace")
