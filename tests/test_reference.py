import inspect

import pyro_bnn as bnn
from scripts import reference


def test_the_page_is_current():
    assert reference.PAGE.read_text(encoding="utf-8") == reference.build(), "make reference"


def test_every_public_name_has_an_entry():
    text = reference.PAGE.read_text(encoding="utf-8")
    names = []
    for name in bnn.__all__:
        thing = getattr(bnn, name)
        names += [f"{name}.{each}" for each in thing.__all__] if inspect.ismodule(thing) else [name]
    assert [name for name in names if f"### `bnn.{name}`\n" not in text] == []
    for cls in (bnn.Posterior, bnn.Prediction, bnn.Comparison):
        members = [name for name in dir(cls) if not name.startswith("_")]
        assert [name for name in members if f"#### `{cls.__name__}.{name}" not in text] == []


def test_a_docstring_becomes_paragraphs_and_lists():
    docstring = """One
        line.

        Args:
            x: A long
                one.
            y: Short.

        Raises:
            ValueError: Rarely.
        """
    assert reference.markdown(docstring) == (
        "One line.\n\n- `x`: A long one.\n- `y`: Short.\n\nRaises:\n\n- `ValueError`: Rarely."
    )
