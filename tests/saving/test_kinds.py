"""Every kind of posterior, through a file and back."""

import json

import pytest
import torch
from cases import run_python
from saved_kinds import FOLDER, KINDS, NEW, X, Y, answers, facts, fit, load

import pyro_bnn as bnn
from pyro_bnn import storage
from pyro_bnn.posterior.saving import VERSION

pytestmark = pytest.mark.filterwarnings("error:save")
RELEASED = sorted(FOLDER.glob("*/*.safetensors"))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, fits = tmp_path_factory.mktemp("saved"), {name: fit(name) for name in KINDS}
    for name, posterior in fits.items():
        posterior.save(folder / name)
    return folder, fits


@pytest.mark.parametrize("path", RELEASED, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_a_file_of_an_earlier_release_opens_whole(path):
    posterior, expected = load(path.stem, path), bnn.load_extra(path)
    torch.testing.assert_close(answers(posterior), expected["answers"], rtol=1e-3, atol=1e-4)
    assert facts(posterior) == expected["facts"]


def test_every_kind_and_every_guide_has_such_a_file():
    paths = list((FOLDER / f"version_{VERSION}").glob("*.safetensors"))
    assert {path.stem for path in paths} == set(KINDS), "run tests/saved_kinds.py"
    text = "".join(json.dumps(storage.read_content(path, "posterior", VERSION)) for path in paths)
    assert [n for n in bnn.guides.__all__ if f'"family": "{n}"' not in text] == ["Guide"]


def test_a_new_process_without_pickle_or_rows_gives_the_same(saved):
    (folder, fits), annealed = saved, FOLDER / "version_1" / "nuts.safetensors"
    code = f"""
import json, sys
import saved_kinds as kinds
kinds.bnn.load

def forbid(event, args):
    if event == "pickle.find_class":
        raise RuntimeError("pickle")

sys.addaudithook(forbid)
del kinds.X, kinds.Y
loaded = {{name: kinds.load(name, {str(folder)!r} + "/" + name) for name in kinds.KINDS}}
found = {{name: [kinds.answers(each), kinds.facts(each)] for name, each in loaded.items()}}
found["draws"] = loaded["nuts"].to_arviz().posterior["w"].values.tolist()
found["free energy"] = kinds.load("nuts", {str(annealed)!r}).free_energy(draws=50)
found["sampled again"] = "jax" in sys.modules
print(json.dumps(found))
"""
    expected = {name: [answers(each), facts(each)] for name, each in fits.items()}
    expected["draws"] = fits["nuts"].to_arviz().posterior["w"].values.tolist()
    expected["free energy"] = json.loads(bnn.load_extra(annealed)["facts"])["estimates"][0][3:]
    assert json.loads(run_python(code)) == expected | {"sampled again": False}


def test_each_is_the_same_when_moved_or_saved_again_or_given_its_rows(saved, tmp_path):
    folder, fits = saved
    for name, posterior in fits.items():
        load(name, folder / name).save(tmp_path / name)
        with_rows = load(name, tmp_path / name, data=(X, None if name == "prior" else Y))
        expected = answers(posterior)
        for each in (posterior.to("cpu"), with_rows):
            assert answers(each).items() >= expected.items(), name
            assert facts(each) == facts(posterior), name
        if posterior._dataset is not None and name != "prior":
            found = [each.log_likelihood(draws=4, seed=0) for each in (posterior, with_rows)]
            assert torch.equal(*found), name


def test_only_a_guide_that_draws_from_the_rows_saves_them(saved):
    folder, fits = saved
    holding = [n for n in fits if X[3].numpy().tobytes() in (folder / n).read_bytes()]
    assert holding == [name for name in fits if name.startswith("collapsed")]


def test_what_needs_the_rows_asks_for_them_and_the_rest_works(saved):
    folder, fits = saved
    loaded, original = load("mean_field", folder / "mean_field"), fits["mean_field"]
    assert loaded.free_energy(draws=50) == original.free_energy(draws=50, seed=0)
    for method in (loaded.log_likelihood, lambda: loaded.free_energy(draws=50, seed=1)):
        with pytest.raises(ValueError, match=r"pass data=\(x, y\) to load"):
            method()
    found = [each.predict(NEW, method="single_pass").variance for each in (loaded, original)]
    assert torch.equal(*found)
    table = bnn.compare({"a": loaded, "b": original}, test=(X, Y), draws=20, seed=0).table
    assert table["test_log_density"]["a"] == table["test_log_density"]["b"]
    model = KINDS["mean_field"].model()
    options = {"steps": 2, "engine": "eager", "seed": 0}
    warm = [
        bnn.svi(model, bnn.guides.MeanField(model), X, Y, init=each, **options).params
        for each in (loaded, original)
    ]
    torch.testing.assert_close(*warm, rtol=0, atol=0)
    stats = load("nuts", folder / "nuts").to_arviz().sample_stats
    assert stats.to_dataset().equals(fits["nuts"].to_arviz().sample_stats.to_dataset())
