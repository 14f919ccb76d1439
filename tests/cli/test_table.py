"""Tables as people save them: the numbers of the clean one, or a message that names the place."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pyro_bnn.cli import sheet
from pyro_bnn.cli.new_rows import read_new_rows
from pyro_bnn.cli.numerals import parse
from pyro_bnn.cli.schema import Schema
from pyro_bnn.cli.sheet import TableError
from pyro_bnn.cli.table import TableOptions, read_table

pytestmark = pytest.mark.filterwarnings("error")

ROWS = [(f"{i}.5", "red" if i % 2 else "blue", f"-{i}.25") for i in range(12)]
CLEAN = "size,colour,Price\n" + "".join(",".join(row) + "\n" for row in ROWS)
X = [[i + 0.5, 1 - i % 2, i % 2] for i in range(12)]


@pytest.fixture(scope="module")
def write(tmp_path_factory):
    path = tmp_path_factory.mktemp("tables") / "table.csv"

    def write(text):
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return write


@pytest.fixture(scope="module")
def read(write):
    return lambda text, **options: read_table(
        write(text), TableOptions(**{"target": "price"} | options)
    )


def with_column(name, cell, text=CLEAN, separator=","):
    lines = text.replace(",", separator).splitlines()
    cells = [name, *(cell(i) for i in range(12))]
    return "".join(f"{a}{separator}{b}\n" for a, b in zip(cells, lines, strict=True))


def numbers(cell, separator):
    """A table in which only the first column can show a decimal mark."""
    plain = "Price\n" + "".join(f"{i * i}\n" for i in range(12))
    return with_column("n", cell, plain, separator)


@pytest.mark.parametrize(
    ("text", "note"),
    [
        (CLEAN, ""),
        ("\ufeff" + CLEAN.replace("\n", "\r\n"), ""),
        (CLEAN.replace("\n", "\r"), ""),
        (CLEAN.replace(",", "\t"), ""),
        (CLEAN.replace(",", "|"), ""),
        (CLEAN.replace(",", "   "), ""),
        (CLEAN.replace(",", " , ").replace("-", "\N{MINUS SIGN}"), ""),
        ("\n,,\n" + CLEAN.replace("\n", ",\n\n"), ""),
        (CLEAN.replace("red", '"red"').rstrip(), ""),
        (CLEAN.replace(",", ";").replace(".", ","), "'-0,25' on line 2 are read as -0.25"),
        (CLEAN.replace("-", "(").replace("25", "25)"), "'(0.25)' on line 2 are read as -0.25"),
        (CLEAN.replace("red", "Red.", 1), "'red', 'Red.' count as one"),
        ("Price, by size\n\n" + CLEAN, "the header is line 3"),
        ("by,me,today\nsep=,\n" + CLEAN, "left out above it: lines 1, 2"),
        (CLEAN + "Total,,-69\n", "line 14 starts with 'Total'"),
        (with_column("", str), "has no name in the header"),
        (with_column("Customer ID", str), "looks like an identifier"),
        (with_column("tags", "a;b|c{}".format), "too many for categories"),
        (with_column("remarks", lambda i: ""), "'remarks' is empty"),
        (with_column("year", lambda i: "2024"), "'year' is the same in every row"),
    ],
)
def test_files_as_people_save_them_read_like_the_clean_one(read, write, text, note):
    table = read(text)
    np.testing.assert_array_equal(table.x, X)
    np.testing.assert_array_equal(table.y, -np.arange(12) - 0.25)
    assert table.schema.input_names == ["size", "colour = blue", "colour = red"]
    assert (table.schema.target, table.schema.classes) == ("Price", None)
    assert "'colour' is read as the categories 'blue', 'red'" in table.notes
    assert note in " ".join(table.notes) if note else len(table.notes) == 1
    schema = read(CLEAN).schema
    np.testing.assert_array_equal(read_new_rows(write(text), schema, None).x, X)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(
    st.decimals(-(10**9), 10**9, places=3),
    st.integers(0, 3),
    st.sampled_from([",.", ".,", " ,", " .", "'.", ["", ","], ["", "."]]),
    st.sampled_from(["", "%", " €", " kg", " m/s"]),
)
def test_a_formatted_number_comes_back_under_its_own_mark(value, places, marks, unit):
    text = f"{value:,.{places}f}".translate({ord(","): marks[0], ord("."): marks[1]})
    found = parse(text + unit)
    assert (found.point if marks[1] == "." else found.comma) == float(round(value, places))
    assert found.unit == unit.strip()


@pytest.mark.parametrize(
    ("text", "options", "first"),
    [
        (numbers("1.2{:02}".format, ","), {}, 1.2),
        (numbers("0,2{:02}".format, ";"), {}, 0.2),
        (numbers("1,2{:02}".format, ";"), {"decimal": "comma"}, 1.2),
        (numbers("1,2{:02}".format, ";"), {"decimal": "point"}, 1200),
        (numbers("1.000.0{:02}".format, ";"), {}, 1e6),
        (numbers('"1,00,0{:02}"'.format, ","), {}, 1e5),
        (with_column("n", '"1,2{:02}"'.format), {}, 1200),
        (
            with_column("n", "1.2{:02}".format, CLEAN.replace(".", "#"), ";").replace("#", ","),
            {},
            1200,
        ),
        (with_column("n", "-${}.50".format), {}, -0.5),
        *(
            (with_column("n", f"{before}{{}}.5{after}".format), {}, 0.5)
            for before, after in [
                ("R$ ", ""),
                ("CHF ", ""),
                ("₺", ""),
                ("", " kr."),
                ("", " sq ft"),
            ]
        ),
        *(
            (with_column("n", lambda i, form=form: form.format(10 + i)), {}, 40.5)
            for form in [
                "1970-02-{} 12:00",
                "1970-02-{}T13:00:00+01:00",
                "1970-02-{} 12:00:00 UTC",
                "1970/2/{} 12:00",
                "{}.02.1970 12:00",
            ]
        ),
    ],
)
def test_marks_follow_from_the_file_or_the_option(read, text, options, first):
    assert read(text, **options).x[0, 0] == first


@pytest.mark.parametrize(
    "text",
    [
        numbers('"1,2{:02}"'.format, ","),
        numbers("1,2{:02}".format, ";"),
        numbers("1.2{:02}".format, ";"),
    ],
)
def test_a_number_with_two_readings_is_never_guessed(read, text):
    with pytest.raises(TableError, match=r"line 2, column 'n'.* with --decimal point, and .*comma"):
        read(text)


def test_text_and_a_few_whole_numbers_are_classes_and_the_user_is_told(read):
    assert read(CLEAN, target="colour").schema.classes == ["blue", "red"]
    graded = CLEAN.replace("red", "10").replace("blue", "3")
    table = read(graded, target="colour")
    assert (table.schema.classes, table.y.tolist()) == (["3", "10"], [0, 1] * 6)
    assert "--task regression" in table.notes[0]
    assert read(graded, target="colour", task="regression").y.tolist() == [3, 10] * 6
    assert read(graded).schema.input_names == ["size", "colour"]
    np.testing.assert_array_equal(read(graded, categorical=["colour"]).x, X)


def test_drop_leaves_a_column_out_unread(read):
    assert read(CLEAN.replace("red", "", 1), drop=["Colour"]).schema.input_names == ["size"]


def test_missing_cells_are_skipped_or_filled_only_when_asked(read):
    gappy = CLEAN.replace("3.5,red", "NA,").replace("-11.25", "")
    skipped, filled = read(gappy, missing="skip"), read(gappy, missing="fill")
    np.testing.assert_array_equal(skipped.x, np.delete(X, [3, 11], 0))
    assert "lines 5, 13" in skipped.notes[0]
    assert filled.schema.input_names[:3] == ["size", "size is missing", "colour = (missing)"]
    assert (len(filled.y), filled.x[3].tolist()) == (11, [6.0, 1, 1, 0, 0])
    assert "'size' is missing on line 5, and gets its median, 6, and a flag" in filled.notes


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (CLEAN.replace("3.5", ""), {}, "line 5, column 'size': '' is missing.*--missing skip"),
        (CLEAN.replace("3.5", "3.5x"), {}, "line 5, column 'size': '3.5x' is not like"),
        (CLEAN.replace("3.5", "inf"), {}, "line 5, column 'size': 'inf' is not a number"),
        (CLEAN.replace("3.5", "1e200"), {}, "line 5, column 'size'.*beyond the limit"),
        (CLEAN.replace("3.5", '"3,5"'), {}, "line 5, column 'size'.*with a decimal point"),
        (CLEAN.replace("3.5", "3,5"), {}, "line 5 has 4 cells, but the header on line 1 names 3"),
        (CLEAN.replace(",", " ").replace("3.5", ""), {"missing": "fill"}, "fewer cells on line 5"),
        (with_column("day", "02.{}.2024".format), {}, "line 2, column 'day': '02.0.2024' is not a"),
        (CLEAN.encode("utf-16"), {}, "line 1 .* not UTF-8"),
        (CLEAN.replace("3.5", '"3.5'), {}, "line 5 cannot be read.*quotes"),
        (CLEAN + "72,all,-69\n", {}, "line 14, column 'Price'.*row of totals"),
        (with_column("day", "01/{:02}/2024".format), {}, "line 2, column 'day'.*2024-01-31"),
        (CLEAN.replace("colour", "size"), {}, "two columns 'size'"),
        (CLEAN.replace("colour", "PRICE"), {}, "could be any of the columns"),
        (CLEAN, {"target": "Prize"}, "no column 'Prize'; the nearest are 'Price'"),
        (CLEAN, {"target": None}, "--target: 'size', 'colour', 'Price'"),
        (CLEAN, {"target": "colour", "task": "regression"}, "holds text"),
        (CLEAN, {"task": "classes"}, "too many for classes"),
        (CLEAN, {"drop": ["price"]}, "is the target"),
        (CLEAN, {"drop": ["size", "colour"]}, "no column is left"),
        (with_column("c", lambda i: "1.5"), {"target": "c"}, "same in every row"),
        ("1,2\n3,4\n", {}, "line 1 should be the header"),
        (CLEAN[:60], {}, "at least 10 rows"),
        (CLEAN[:18], {}, "no rows under its header"),
        (CLEAN.replace("3.5,red", "3.5,réd").encode("cp1252"), {}, "line 5 .* not UTF-8"),
        ("", {}, "is empty"),
    ],
)
def test_a_file_that_cannot_be_read_names_the_place(read, text, options, message):
    with pytest.raises(TableError, match=message):
        read(text, **options)


@pytest.mark.parametrize("limit", ["MAX_BYTES", "MAX_ROWS", "MAX_COLUMNS", "MAX_CELLS"])
def test_a_table_beyond_a_limit_is_refused(read, monkeypatch, limit):
    monkeypatch.setattr(sheet, limit, 2)
    with pytest.raises(TableError, match="the limit"):
        read(CLEAN)


@settings(max_examples=120, derandomize=True, deadline=None)
@given(
    st.lists(
        st.tuples(st.integers(0, len(CLEAN)), st.text(',;"\n\t .-e(%19²٣a', max_size=3)), max_size=4
    ),
    st.sampled_from([None, "skip", "fill"]),
)
def test_a_mistyped_file_gives_finite_numbers_or_a_message(read, slips, missing):
    text = CLEAN
    for place, typed in slips:
        text = text[:place] + typed + text[place + 1 :]
    try:
        table = read(text, missing=missing)
    except TableError:
        return
    assert np.isfinite(table.x).all()
    assert table.x.shape == (len(table.y), len(table.schema.input_names))
    assert len(table.y) >= 12 or "left out" in " ".join(table.notes)


def test_new_rows_are_matched_by_name_and_none_is_guessed(read, write):
    schema = Schema.from_json(read(CLEAN).schema.to_json())
    rows = read_new_rows(write("COLOUR;extra;Size\nRED;a;1,5\ngreen;b;2\nblue;c;\n"), schema, None)
    assert rows.x[0].tolist() == [1.5, 0, 1]
    assert rows.problems.tolist() == ["", "the fit never saw the COLOUR 'green'", "Size is missing"]
    assert ["line 4" in rows.notes[1], "line 3" in rows.notes[2]] == [True, True]
    for text, message in {
        "size\n1\n": "needs the column 'colour'",
        "size,colour\n1%,red\n": "line 2, column 'size'.*had no unit",
        "size,colour\n1,green\n": "no row can be predicted",
    }.items():
        with pytest.raises(TableError, match=message):
            read_new_rows(write(text), schema, None)


def test_a_new_row_that_lacks_a_cell_is_pointed_out(read, write):
    schema = read(CLEAN, drop=["colour"]).schema
    rows = read_new_rows(write("other,size,Price\n7,1.5,\n2.5,3\n7,4.5,1\n"), schema, None)
    assert "fewer cells on line 3 than" in rows.notes[0]


def test_a_target_among_new_rows_is_written_like_its_prediction_or_left_as_it_is(read, write):
    schema = read(CLEAN, drop=["colour"]).schema
    for cell, expected in [("-2,5", -2.5), ("to come", "to come")]:
        rows = read_new_rows(write(f"size;price\n1,5;{cell}\n"), schema, None)
        assert rows.cells["price"].tolist() == [expected]


def test_codes_are_not_taken_for_money(read):
    assert read(CLEAN.replace("red", "SKU 1").replace("blue", "SKU 2")).x.shape == (12, 3)


def test_one_new_column_is_not_split_at_its_commas_nor_read_against_the_fits_mark(read, write):
    schema = read(CLEAN.replace(",", ";").replace(".", ","), drop=["colour"]).schema
    assert read_new_rows(write("size\n1,5\n2,5\n"), schema, None).x.tolist() == [[1.5], [2.5]]
    with pytest.raises(TableError, match="--decimal"):
        read_new_rows(write("size\n1.500\n"), schema, None)
