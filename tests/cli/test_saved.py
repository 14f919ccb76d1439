"""`predict` opens what `fit` wrote in any release."""

import io

import pandas as pd
import pytest
from saved_tables import FOLDER, TARGETS, predicted

import pyro_bnn as bnn
from pyro_bnn.cli.fitted import VERSION

RELEASED = sorted(FOLDER.glob("*/*.safetensors"))


@pytest.mark.parametrize("path", RELEASED, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_a_file_of_an_earlier_release_gives_its_recorded_predictions(path, tmp_path):
    texts = predicted(path, tmp_path), bnn.load_extra(path)["predicted"]
    found, recorded = (pd.read_csv(io.StringIO(text)) for text in texts)
    pd.testing.assert_frame_equal(found, recorded, rtol=1e-3, atol=1e-4)
    assert found[f"{TARGETS[path.stem]}_note"].isna().tolist() == [True, True, True, False]


def test_todays_format_has_such_files():
    names = {path.stem for path in RELEASED if path.parent.name == f"version_{VERSION}"}
    assert names == set(TARGETS), "run tests/saved_tables.py"
