"""Columns that are released beside the text."""

import csv
from datetime import date, datetime, timedelta
from pathlib import Path

import numpy as np
import pytest
import tiny

import leakgauge
from leakgauge import LeakgaugeError
from leakgauge.data.read import Hints, read_table
from leakgauge.data.shapes import load_records
from leakgauge.data.table import Format
from leakgauge.data.values import value_of
from leakgauge.data.write import write_rows
from leakgauge.methods.synthesis import columns
from leakgauge.methods.synthesis.table import Marginal
from leakgauge.privacy import queries
from leakgauge.privacy.plan import Event, Spend

RANDOM = np.random.default_rng(0)
DAYS = [date(2021, 3, 1) + timedelta(int(day)) for day in RANDOM.integers(0, 400, 3000)]
AMOUNTS = RANDOM.uniform(0, 4000, 3000)


def released(cells, noise=5):
    """The column as the noised statistics find it, and a cell drawn for each real one's code."""
    rows = [[value_of(cell)] for cell in cells]
    kept = queries.noised_keys(
        (key for row in rows for key in columns.keys_of(row)),
        (),
        Spend("", Event(1, noise, 3), None, 8 * noise),
    )
    (column,) = columns.read_columns(rows, 1, kept, lambda _, own: (queries.noised_sum(own, noise), noise))
    return [column.cell(column.code(row[0]), RANDOM) for row in rows]


@pytest.mark.parametrize(
    ("cells", "number"),
    [
        (RANDOM.integers(18, 90, 3000).tolist(), float),
        (RANDOM.integers(1950, 2020, 3000).tolist(), float),
        (RANDOM.normal(0, 50, 3000).round(2).tolist(), float),
        (
            [f"{x:.1f}".replace(".", ",") for x in RANDOM.normal(37, 1, 3000)],
            lambda text: float(text.replace(",", ".")),
        ),
        ([f"${x:,.2f}" for x in AMOUNTS], lambda text: float(text[1:].replace(",", ""))),
        (
            [f"{x:,.2f} €".translate(str.maketrans(",.", ".,")) for x in AMOUNTS],
            lambda text: float(text[:-2].replace(".", "").replace(",", ".")),
        ),
        ([f"{x:.5E}" for x in AMOUNTS], float),
        ([f"{day:%d %b %Y}" for day in DAYS], lambda text: datetime.strptime(text, "%d %b %Y").toordinal()),
        ([f"{day:%m/%d/%y}" for day in DAYS], lambda text: datetime.strptime(text, "%m/%d/%y").toordinal()),
        (DAYS, date.toordinal),
        ([datetime(day.year, day.month, day.day, 9) for day in DAYS], date.toordinal),
        ([day.isoformat() for day in DAYS], lambda text: date.fromisoformat(text).toordinal()),
        ([f"{day:%m/%d/%Y}" for day in DAYS], lambda text: datetime.strptime(text, "%m/%d/%Y").toordinal()),
        ([f"{day:%d.%m.%Y}" for day in DAYS], lambda text: datetime.strptime(text, "%d.%m.%Y").toordinal()),
    ],
)
def test_numbers_and_dates_keep_their_type_and_their_spread(cells, number):
    made = released(cells)
    assert set(map(type, made)) == set(map(type, cells))
    real, own = (np.array(list(map(number, each))) for each in (cells, made))
    assert np.quantile(own, [0.15, 0.5, 0.85]) == pytest.approx(
        np.quantile(real, [0.15, 0.5, 0.85]), abs=0.3 * real.std()
    )
    assert np.median(abs(own - real)) < 0.3 * real.std()


@pytest.mark.parametrize(
    ("text", "point"),
    [
        ("1,234", 1234),
        ("1.234", 1.234),
        ("0,125", 0.125),
        ("-$1,234.50", -1234.5),
        ("1\xa0234,5", 1234.5),
        ("12 %", 12),
        ("007", None),
        ("1,23,4", None),
        ("1E+99", None),
    ],
)
def test_a_number_is_read_as_people_write_it(text, point):
    assert value_of(text).point == point


def test_the_shares_keep_real_heaps_and_none_of_the_chance_in_who_was_counted():
    def shares(points):
        levels = [np.histogram(points, 8**level, (0, 1))[0].astype(float) for level in (1, 2, 3)]
        return np.array(columns._shares(levels, 2))

    even = np.random.default_rng(1).random(3000)
    assert np.mean(np.isclose(shares(even), 1 / 512)) > 0.7
    assert shares([*even, *[0.5] * 1000])[256] == pytest.approx(0.25, abs=0.02)


def test_a_blur_adds_to_the_noise_of_pairs():
    pair = Marginal((1, 2), (0.0,) * 10_000, 4).blurred(3)
    assert (pair.noise, np.hypot(np.std(pair.counts), 4)) == (12, pytest.approx(12, rel=0.05))


def test_a_column_whose_decimal_mark_is_unclear_is_refused():
    def read(*cells):
        return load_records([{"text": "a note", "n": cell} for cell in cells]).releasing(["n"], ())

    assert [row[0].point for row in read("1.234,5", "0,125").values] == [1234.5, 0.125]
    with pytest.raises(LeakgaugeError, match="'1,234' beside '0,125'"):
        read("1,234", "0,125")


def test_another_currency_is_blank_and_counted():
    cells = [f"${x:.0f}" for x in AMOUNTS] + [f"€{x:.0f}" for x in AMOUNTS[:1000]]
    made = released(cells)
    assert ({cell[0] for cell in made[:3000]}, set(made[3000:])) == ({"$"}, {None})
    values = list(map(value_of, ["Pub", "Pub", "Pub", "Inn", ""]))
    assert columns.blanked(columns.Column((None, "Pub")), values) == 0.25


def test_common_values_stay_as_they_are_and_one_units_value_or_extreme_is_never_released():
    for common in ([1, 2, 5], ["007", "Pub", ""], [True, False, None]):
        assert released([*common * 300, tiny.SECRET]) == [
            *[cell if cell != "" else None for cell in common] * 300,
            None,
        ]
    ages = RANDOM.integers(18, 90, 3000).tolist()
    assert max(released([*ages, 10**9])) <= 128
    assert released([*ages, tiny.SECRET])[-1] is None  # one row cannot change the column's type


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet", ".xlsx"])
def test_cells_are_written_with_their_types(suffix):
    rows = [
        {"text": "=1+1", "n": 3, "x": -2.5, "day": date(2020, 1, 2)},
        {"text": "b", "n": None, "x": 1.0, "day": None},
    ]
    first, second = (
        row
        for _, row in read_table(
            write_rows(Path("a"), rows, Format(suffix, header=True)), ("text",), Hints()
        ).rows
    )
    assert [value_of(first[name]).point for name in ("n", "x", "day")] == [
        3,
        -2.5,
        date(2020, 1, 2).toordinal(),
    ]
    assert value_of(second.get("n")) == value_of(second.get("day")) == value_of(None)


def test_a_table_keeps_its_pairs_and_its_text_follows_its_row(model_folder):
    food = RANDOM.integers(0, 2, 3000)
    area, age = np.where(RANDOM.random(3000) < 0.9, food, 1 - food), RANDOM.integers(20, 50, 3000) + 40 * food
    rows = zip(
        range(3000),
        np.array(["soup", "cake"])[food],
        tiny.about(food),
        np.array(["N", "S"])[area],
        age,
        strict=True,
    )
    with Path("a.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=";").writerows([("Ref", "Food", "Text", "Area", "Age"), *rows])
    options = {"model": model_folder, "encoder": "none", "count": 400, "max_length": 24, "max_advantage": 0.3}
    result = leakgauge.synthesize("a.csv", columns="age, FOOD,area", **options)
    header, *made = csv.reader(result.synthetic.open(encoding="utf-8-sig", newline=""), delimiter=";")
    assert (result.verdict, header, leakgauge.verify(result.release).problems) == (
        "pass",
        ["Food", "Text", "Area", "Age"],
        (),
    )
    cake = np.array([row[0] == "cake" for row in made])
    assert (cake == [row[2] == "S" for row in made]).mean() == pytest.approx(0.9, abs=0.07)
    assert (cake == [int(row[3] or 0) > 55 for row in made]).mean() > 0.85
    own = [
        len({"that", "it", "by", "from", "as"} & set(words))
        > len({"was", "with", "for", "on", "at"} & set(words))
        for words in (row[1].split() for row in made)
    ]
    assert (cake == own).mean() > 0.8


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"columns": "gone"}, "no column is named 'gone'"),
        ({"columns": "who", "user": "Who"}, "already the text, the user or the label"),
        ({"columns": "who", "identifiers": "WHO"}, "among the --identifiers"),
    ],
)
def test_a_column_that_cannot_be_released_is_refused(options, cause):
    with pytest.raises(LeakgaugeError, match=cause):
        leakgauge.synthesize([{"who": 1, "text": "a"}], **options)
