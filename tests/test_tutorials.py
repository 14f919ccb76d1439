"""Each tutorial's own code, with short fits, and the runner that refreshes the pages."""

import re
from functools import partial

import pytest
import torch
from PIL import Image
from transformers import Dinov2Config, Dinov2Model

import pyro_bnn as bnn
from scripts import tutorials

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*NOT CONVERGED",
    "ignore:__array__ implementation:DeprecationWarning",  # matplotlib reading a tensor
)
PAGES = {int(page.name.split("-")[0]): page for page in tutorials.PAGES}


@pytest.fixture
def follow(tmp_path, monkeypatch):
    """Runs a page, and returns its variables."""

    def overrule(owner, name, **options):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **given: function(*args, **given | options))

    def follow(number, *, steps=10, **constants):
        overrule(bnn, "svi", steps=steps, engine="eager")
        overrule(bnn.singular, "Method", steps=steps, engine="eager")
        overrule(bnn, "nuts", chains=2, warmup=100, draws=100, max_tree_depth=6)
        overrule(bnn, "compare", draws=100, anneal=False)
        page = PAGES[number]
        result = tutorials.run(page, tmp_path, constants)
        blocks = tutorials.BLOCK.finditer(page.read_text(encoding="utf-8"))
        shown = [(block["printed"] or "").count("\n") for block in blocks]
        assert [printed.count("\n") for printed in result.printed] == shown, "make tutorials"
        return result.names

    return follow


def test_every_tutorial_has_a_test():
    tested = re.findall(r"\btest_(\d+)_", " ".join(globals()))
    assert list(map(int, tested)) == list(PAGES)


def test_1_nuts_learns_the_curve_and_is_unsure_away_from_the_data(follow):
    page = follow(1)
    among, between, beyond = page["prediction"].epistemic
    assert 5 * among < min(between, beyond)
    assert page["report"].table.loc["NUTS", "rmse"] == pytest.approx(0.2, abs=0.05)
    saved, loaded = (f.sample(3, seed=0) for f in (page["fits"]["collapsed"], page["loaded"]))
    torch.testing.assert_close(saved, loaded)


def test_2_every_guide_lies_above_the_exact_free_energy(follow):
    gaps = follow(2)["gaps"]
    assert len(gaps) == 3
    assert all(0 < gap < 10 for gap in gaps.values())


def test_3_the_collapsed_guide_has_the_lowest_free_energy(follow):
    page = follow(3, SIZES=[20, 40], SEEDS=2)
    assert page["report"].table["free_energy"].idxmin() == "collapsed"
    cells = page["result"].table.set_index(["method", "n", "seed"])["free_energy"]
    assert (cells["collapsed"] < cells["mean-field"]).sum() == 4


def test_4_the_tilt_keeps_the_signal_that_mean_field_blows_up(follow):
    page = follow(4, steps=2, DEPTH=6)
    last = {
        name: bnn.signal_propagation(start, page["x"][:50], draws=5, seed=0)["measured"].iloc[-1]
        for name, start in page["starts"].items()
    }
    assert last["tilted, wide start"] < 10
    assert last["mean-field, wide start"] > 100


def test_5_only_a_correlated_posterior_minds_having_its_layers_shuffled(follow):
    page = follow(5)

    def cost(name):
        first, second = (page["draws"][name][site] for site in ("first", "second"))
        return page["rmse"](first, second.roll(333, 0)) / page["rmse"](first, second)

    assert cost("NUTS") > 1.1
    assert cost("per-unit") == pytest.approx(1, abs=0.01)


def test_6_abstaining_removes_errors_and_strange_digits(follow):
    page = follow(6, steps=100)
    wrong, answered = page["wrong"].float(), page["answered"]
    assert wrong[answered].mean() < wrong.mean() < 0.3
    assert page["refused"].float().mean() > 1.5 * (~answered).float().mean()


def test_7_the_served_module_gives_the_calibrated_prediction(follow, tmp_path):
    config = Dinov2Config(hidden_size=16, num_hidden_layers=2, num_attention_heads=2, image_size=42)
    Dinov2Model(config).save_pretrained(tmp_path / "tiny")
    page = follow(7, NAME=str(tmp_path / "tiny"))
    plain, single = page["familiar"].values()
    torch.testing.assert_close(page["served"](page["x_test"])["probs"], single.probs)
    assert torch.equal(plain.probs.argmax(-1), single.probs.argmax(-1))
    assert single.entropy.mean() > plain.entropy.mean()


def test_8_each_round_measures_the_peak_of_a_draw_that_fits_the_data(follow):
    page = follow(8, steps=200, ROUNDS=3)
    assert len(page["x"]) == 3 + 3
    for _, drawn, x, y, proposal in page["rounds"]:
        assert (drawn(x) - y).abs().max() < 4 * page["NOISE"]
        assert drawn(proposal) > drawn(page["grid"]).max() - 0.02


@pytest.fixture
def page(tmp_path):
    (tmp_path / "images").mkdir()
    (tmp_path / "page.md").write_text(
        "```python\nSIZE = 2\nprint('λ', SIZE)\n```\n\nThen:\n\n"
        "```python\nfrom PIL import Image\nImage.new('RGB', (SIZE, 1)).save('dot.png')\n```\n\n"
        "```text\nstale\n```\n\n![A dot](images/dot.png)\n",
        encoding="utf-8",
    )
    return tmp_path / "page.md"


def test_a_refresh_replaces_outputs_and_pictures_and_nothing_else(page):
    read = partial(page.read_text, encoding="utf-8")
    expected = read().replace("```text\nstale\n```\n\n", "")
    expected = expected.replace("Then:", "```text\nλ 2\n```\n\nThen:")
    for _ in range(2):
        tutorials.refresh(page)
        assert read() == expected
    with Image.open(page.parent / "images" / "dot.png") as picture:
        assert picture.size == (2, 1)


def test_constants_are_replaced_and_must_exist(page):
    assert tutorials.run(page, page.parent, {"SIZE": 5}).printed == ["λ 5\n", ""]
    with pytest.raises(ValueError, match="does not set ROWS"):
        tutorials.run(page, page.parent, {"ROWS": 5})


def test_a_page_that_fails_is_left_alone_and_the_error_points_into_it(page):
    text = page.read_text(encoding="utf-8") + "\n```python\n1 / 0\n```\n"
    page.write_text(text, encoding="utf-8")
    with pytest.raises(ZeroDivisionError) as error:
        tutorials.refresh(page)
    assert error.traceback[-1].lineno == text.splitlines().index("1 / 0")
    assert page.read_text(encoding="utf-8") == text
    assert not any((page.parent / "images").iterdir())


def test_a_picture_that_the_code_does_not_make_is_an_error(page):
    page.write_text("![Gone](images/gone.png)\n")
    with pytest.raises(ValueError, match=r"shows \['gone.png'\]"):
        tutorials.refresh(page)
