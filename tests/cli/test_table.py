import numpy as np
import pytest

from pyro_bnn.cli.table import TableError, read_table

ROWS = [(f"{i}.5", "red" if i % 2 else "blue", f"-{i}.25") for i in range(12)]
CLEAN = "size,colour,Price\n" + "".join(",".join(row) + "\n" for row in ROWS)


def read(tmp_path, text, target="Price", task=None, drop=()):
    path = tmp_path / "table.csv"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_table(path, target, task, drop)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", " , ").replace("-", "\N{MINUS SIGN}"),
        "\n,,\n" + CLEAN.replace("\n", ",\n\n"),
        CLEAN.replace("red", '"red"').rstrip(),
        CLEAN.replace("red", "Red.", 1),
        "Prices, by size\n\n" + CLEAN,
        "," + CLEAN.rstrip().replace("\n", "\n7,"),
        CLEAN.replace("\n", ",\n").replace("Price,", "Price,remarks"),
    ],
)
def test_files_as_people_save_them_read_like_the_clean_one(tmp_path, text):
    table = read(tmp_path, text, target="price")
    expected = [[i + 0.5, 1 - i % 2, i % 2] for i in range(12)]
    np.testing.assert_array_equal(table.x, expected)
    np.testing.assert_array_equal(table.y, -np.arange(12) - 0.25)
    assert table.input_names == ["size", "colour = blue", "colour = red"]
    assert (table.target_name, table.classes) == ("Price", None)
    assert "'colour' holds text" in table.notes[-1]


def test_text_and_a_few_whole_numbers_are_classes_and_the_user_is_told(tmp_path):
    assert read(tmp_path, CLEAN, "colour").classes == ["blue", "red"]
    graded = CLEAN.replace("red", "7").replace("blue", "3")
    table = read(tmp_path, graded, "colour")
    assert (table.classes, table.y.tolist()) == (["3", "7"], [0, 1] * 6)
    assert "--task regression" in table.notes[0]
    assert read(tmp_path, graded, "colour", "regression").y.tolist() == [3, 7] * 6


def test_drop_leaves_a_column_out_unread(tmp_path):
    assert read(tmp_path, CLEAN.replace("red", "", 1), drop=["Colour"]).input_names == ["size"]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (CLEAN.replace("3.5", ""), {}, "line 5, column 'size': '' is missing"),
        (CLEAN.replace("3.5", "3.5x"), {}, "line 5, column 'size': '3.5x' is not a plain number"),
        (CLEAN.replace("3.5", "inf"), {}, "line 5, column 'size'"),
        (CLEAN.replace(".5", "%"), {}, "line 2, column 'size': '0%'"),
        (CLEAN.replace("3.5,", "3,5,"), {}, "line 1 should be the header"),
        (CLEAN.replace("colour", "size"), {}, "two columns 'size'"),
        (CLEAN, {"target": "Prize"}, "no column 'Prize'; the nearest are Price"),
        (CLEAN, {"target": None}, "--target: size, colour, Price"),
        (CLEAN, {"target": "colour", "task": "regression"}, "holds text"),
        (CLEAN, {"task": "classes"}, "too many for categories"),
        (CLEAN[:60], {}, "at least 10 rows"),
        (CLEAN.encode("utf-16"), {}, "UTF-8"),
        ("", {}, "is empty"),
    ],
)
def test_a_file_that_cannot_be_read_names_the_place(tmp_path, text, options, message):
    with pytest.raises(TableError, match=message):
        read(tmp_path, text, **options)
