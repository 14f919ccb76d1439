import inspect
import re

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
        entry = text.split(f"### `bnn.{cls.__name__}`")[1].split("\n### ")[0]
        members = {name for name in dir(cls) if not name.startswith("_")}
        missing = {name for name in members if not re.search(rf"`(\w+\.)?{name}[`(]", entry)}
        assert missing == set(reference.INTERNAL.get(cls, []))


def test_a_docstring_becomes_paragraphs_and_lists():
    docstring = """One
        line.

        Args:
            x: A long
                one.
            y: Either

                - this;
                - or that.

        Raises:
            ValueError: Rarely.
        """
    assert reference.markdown(docstring) == (
        "One line.\n\n- `x`: A long one.\n- `y`: Either\n  - this;\n  - or that.\n\n"
        "Raises:\n\n- `ValueError`: Rarely."
    )
