import datetime
import io
import json
import pickle
import subprocess
import sys
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from kerastorch.preprocessing import Table

pytestmark = pytest.mark.cpu_only
NAN = float("nan")
AMOUNTS = np.random.default_rng(0).uniform(-3000, 2_000_000, 60).round(2)
DAYS = pd.date_range("2023-12-20", periods=60, freq="5D")


def frame(cells):
    return pd.DataFrame({"x": cells})


def adapted(cells, kind=None, target=None):
    return Table(kind and {"x": kind}).adapt(frame(cells), target=target)


def read(table, cells):
    """Return the numbers, dates or levels that the cells are taken for."""
    (column,) = table._columns(frame(cells))
    if column.kind == "date":
        return pd.to_datetime(column.values * 86_400, unit="s").round("ms").tolist()
    if column.kind == "category":
        names = [*column.texts[:-1], "unknown"]
        return [None if np.isnan(one) else names[int(one)] for one in column.values]
    return column.values.tolist()


def through_csv(table, **options):
    return pd.read_csv(io.StringIO(table.to_csv(index=False)), skip_blank_lines=False, **options)


def european(text):
    return text.translate(str.maketrans(",.", ".,"))


@pytest.mark.parametrize(
    "write",
    [
        str,
        " {} ".format,
        "{:,.2f}".format,
        "${:,.2f}".format,
        "{:.2f} EUR".format,
        "{:.10e}".format,
        "{:,.2f} kg".format,
        lambda v: european(f"{v:,.2f} €"),
        lambda v: european(f"R$ {v:.2f}"),
        lambda v: european(f"{v:,.2f}").replace(".", "\u202f"),
        lambda v: f"CHF {v:,.2f}".replace(",", "\u2019"),
        lambda v: f"({-v:,.2f})" if v < 0 else f"{v:,.2f}",
        lambda v: f"{-v:.2f}-" if v < 0 else f"{v:.2f}",
        lambda v: f"{v:.2f}".replace("-", "\u2212").replace("1", "\uff11"),
        lambda v: f"-£{-v}" if v < 0 else f"£{v}",
        lambda v: f"{v} %",
        lambda v: f"${v / 1000:.5f}K",
        lambda v: f"{abs(v):,.2f} {'CR' if v < 0 else 'DR'}",
        lambda v: f"{abs(v):,.2f}{' CR' * (v < 0)}",
        lambda v: f"{v / 1000:.5f}k" if v > 1000 else str(v),
        lambda v: f"{v / 1e6:.8f}M" if v > 1e6 else f"{v / 1000:.5f}K",
        lambda v: f"{v / 1e6:.8f}M" if v > 1e6 else f"{v:,}",
        lambda v: f"${v / 1e6:.8f} million" if v > 1e6 else f"${v:,}",
        lambda v: f"{v}{'*' * (int(v) % 4 == 0)}",
        lambda v: Decimal(str(v)),
        lambda v: v if v > 1e6 else f"{v:,}",
    ],
)
def test_numbers_are_read_however_they_are_written(write):
    amounts = [-12.5, *AMOUNTS.tolist()]
    cells = list(map(write, amounts))
    table = adapted(cells)
    assert read(table, cells) == pytest.approx(amounts, rel=1e-9)
    assert read(table, amounts) == amounts


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["1,234", "987", "12,000"], [1234, 987, 12_000]),
        (["1,234", "1,234,567"], [1234, 1_234_567]),
        (["12,34,567", "1,234"], [1_234_567, 1234]),
        (["$1,234", "$5,678"], [1234, 5678]),
        (["1,234", "0,125"], [1.234, 0.125]),
        (["1,234", "12,5"], [1.234, 12.5]),
        (["1.234", "5.678"], [1.234, 5.678]),
        (["1.234", "1.234.567"], [1234, 1_234_567]),
        (["1.234 €", "987 €"], [1234, 987]),
        (["TRUE", "false", "?"], [1, 0, NAN]),
        (["06:30", "6:30 PM", "12:15 am"], [6.5, 18.5, 0.25]),
        (["1 days 12:00:00", "P0DT6H0M0S"], [1.5, 0.25]),
        (["36 months", "1 month", "2 years"], [36, 1, 24]),
        (["2 kg", "1.5 kg", "500 g", "10 lbs"], [2, 1.5, 0.5, 4.5359237]),
        (["800 m", "900 m", "1.2 km"], [800, 900, 1200]),
        (["30 m", "45 m", "2 h"], [30, 45, 120]),
        (["1.8 m", "1.7 m", "1.75"], [1.8, 1.7, 1.75]),
        (["280.5 K", "310.5 K", "300"], [280.5, 310.5, 300]),
        (["45%", "7%", "0.5", "0.25", "1"], [0.45, 0.07, 0.5, 0.25, 1]),
        (["45%", "7%", "0.5", "25", "1"], [45, 7, 0.5, 25, 1]),
        (["CHF 1\u2019200.-", "CHF 12.50", "CHF -3.-"], [1200, 12.5, -3]),
        (["1.200,- €", "12,50 €", "7 EUR"], [1200, 12.5, 7]),
        ([" $ -   ", " $ 12.00 ", "-"], [0, 12, NAN]),
        (["Rs. 1,234", "Rs. 5,678"], [1234, 5678]),
        (["45:00", "54:00", "1:30:00"], [0.75, 0.9, 1.5]),
        (["08:30", "23:00", "09:30:00"], [8.5, 23, 9.5]),
        ([str(datetime.timedelta(hours=one)) for one in (6, 12, 36)], [0.25, 0.5, 1.5]),
        (["1h 30m", "5h 60m", "3h"], [0.0625, 0.25, 0.125]),
    ],
)
def test_other_cells_settle_what_a_separator_means(cells, numbers):
    assert read(adapted(cells), cells) == pytest.approx(numbers, nan_ok=True)


@pytest.mark.parametrize(
    ("cells", "typed", "first"),
    [
        (["1,234", "5,678"], "1,234.5", 1234),
        (["1,234", "5,678"], "1.234,5", 1.234),
        (["1.234 €", "5.678 €"], "1.234,5", 1234),
        (["1,234", "1.5", "2,5"], "1,234.5", 1234),
        (["$12", "¥1800"], "number", 12),
        (["12 USD", "15 CAD"], "number", 12),
        (["03/04/2024", "05/06/2024"], "%d/%m/%Y", pd.Timestamp("2024-04-03")),
        (["3-4-24 18:00", "5-6-24 9:00"], "%m-%d-%y", pd.Timestamp("2024-03-04 18:00")),
        (["03/04/2024", "13/01/2024", "01/13/2024"], "%d/%m/%Y", pd.Timestamp("2024-04-03")),
        (DAYS.strftime("%y/%m/%d"), "%y/%m/%d", DAYS[0]),
    ],
)
def test_an_ambiguous_column_is_refused_with_the_type_that_settles_it(cells, typed, first):
    with pytest.raises(ValueError, match="Column 'x' .*column_types=") as refusal:
        adapted(cells)
    assert f"{{'x': {typed!r}}}" in str(refusal.value)
    assert read(adapted(cells, typed), cells)[0] == first


def test_thousands_that_read_csv_took_for_fractions_are_refused_and_true_fractions_are_not():
    counts = np.random.default_rng(0).integers(100, 4000, 60)
    misread = through_csv(frame([european(f"{one:,}") for one in counts])).x
    with pytest.raises(ValueError, match="thousands='.'.*column_types={'x': 'number'}"):
        adapted(misread)
    assert read(adapted(misread, "number"), misread) == misread.tolist()
    weights = np.random.default_rng(0).lognormal(3, 1, 60).round(3).tolist()
    for cells in (
        weights,
        [*weights, *[999] * 9],
        [*np.add(weights, 5).round(3), *range(500, 510)],
    ):
        assert read(adapted(cells), cells) == cells
    assert read(adapted(counts), [1500.5, 250.25]) == [1500.5, 250.25]


def test_the_sizes_in_training_settle_what_a_later_cell_means():
    assert read(adapted(AMOUNTS), ["1,234"]) == [1234]
    assert [read(adapted([0, top]), ["45%"])[0] for top in (0.9, 90)] == [0.45, 45]
    assert read(adapted([True, False]), ["Yes", "no", "TRUE"]) == [1, 0, 1]
    assert read(adapted([0.1234, 2.5]), ["1,234"]) == [1.234]
    with pytest.raises(ValueError, match="'1,234'.*sizes in training"):
        read(adapted([0.1234, 2500.0]), ["1,234"])


@pytest.mark.parametrize(
    ("trained", "later", "message"),
    [
        (AMOUNTS, ["large"] * 5, "such as 'large'.*held numbers"),
        (AMOUNTS, ["12 kg"], "such as '12 kg'"),
        (["see note", *AMOUNTS], ["12 kg"], "such as '12 kg'"),
        (["1,234.5", "7.5"], ["1.234", "12,5"], "not written as in training"),
        (["1.234.567", "1.234"], [12.345], "marked thousands"),
        (np.arange(500, 90_000, 99), [12.345], "marked thousands"),
        (np.arange(0, 90_000, 99), (np.arange(1001, 9000, 99) / 1000), "marked thousands"),
        (["1.234.567,5", "20.000"], [950.0], "marked thousands"),
        (["$12", "15 USD"], ["€12"], "several currencies"),
        (["12 kg", "15 kg"], ["3 days"], "such as '3 days'"),
        (["45%", "7%"], [0.45], "percentages"),
        (pd.to_timedelta([1, 2], "D"), [86_400_000], "durations"),
        (DAYS, ["03/04/2024"], "column_types={'x': '%d/%m/%Y'}"),
        (DAYS, [7], "held dates"),
        (DAYS.strftime("%d/%m/%Y"), ["03/04/2024", "03/14/2024"], "not written as in training"),
        (["Ayr", "Bath"], [1], "holds 1, .*categories"),
        (["Ayr", "Bath"], ["1", "2"], "categories"),
        (["1.1", "1.10", "beta"], [1.1], r"\['1.1', '1.10'\].*dtype="),
    ],
)
def test_a_later_column_that_holds_something_else_is_refused_by_name(trained, later, message):
    table = adapted(trained)
    with pytest.raises(ValueError, match=f"Column 'x' .*{message}"):
        read(table, later)


@pytest.mark.parametrize("stray", ["?", " ", "#DIV/0!", "-", "n.a.", "see note", "12..5", "<5"])
@pytest.mark.parametrize("values", [AMOUNTS, np.arange(60) % 3, np.arange(60) % 2 > 0, DAYS])
def test_a_stray_cell_is_missing(stray, values):
    cells = through_csv(frame([stray, *values])).x
    table, clean = adapted(cells), adapted(values)
    assert table.columns_["x"].kind == clean.columns_["x"].kind
    assert (table.columns_["x"].missing, table.columns_["x"].unparsed) == (1, 1)
    for one in (table, clean):
        assert pd.isna(read(one, cells)[0])
        assert read(one, cells)[1:] == read(clean, values)
    assert pd.isna(read(table, [stray])[0])


@pytest.mark.parametrize(
    ("cells", "kind"),
    [
        ([*AMOUNTS, *["not measured", "<LOD"] * 50], "number"),
        ([1, 2, *["?"] * 20], "number"),
        (["01", "02", "03", "2A"] * 10, "category"),
        (["0", "1", "2"] * 40 + ["3+"] * 3, "category"),
        (["02134", "10001"] * 5, "category"),
        (["1A", "2A", "3A"] * 5, "category"),
        (["1M", "3M", "1Y"] * 5, "category"),
        (["4K", "8K", "1080", "720"] * 5, "category"),
        ([f"{row}{seat}" for row in range(1, 30) for seat in "ABDGKM"] * 2, "category"),
        ([*DAYS.strftime("%b-%d")] * 2, "category"),
        ([10**18 + i for i in range(5)] * 5, "category"),
        ([10**15, 10**16, 10**17] * 5, "number"),
        (["A1", "A2", "B-3"] * 5, "category"),
        (["1.2.10", "1.10.11", "2.1.12"] * 5, "category"),
        (["10.0.0.1", "192.168.1.1"] * 5, "category"),
        (["18-24", "25-34", "10-12"] * 5, "category"),
        ([f"{year}-{year % 100 + 1:02}" for year in range(2005, 2020)] * 2, "category"),
        (["1. No"] * 99 + ["2. Yes"], "category"),
        (["May", "June", "Monday"] * 5, "category"),
        (["TRUE", "FALSE", "MAYBE"] * 5, "category"),
        (["I strongly agree with this", "I do not agree at all"] * 30, "category"),
        ([f"customer {i % 30}" for i in range(60)], "category"),
        (pd.Categorical([3, 1, 2] * 5), "category"),
        (pd.Categorical(AMOUNTS), "number"),
        (pd.Categorical(DAYS.astype(str)), "date"),
        ([*DAYS.astype(str), *["never"] * 30], "date"),
        ([f"room {i % 7} is a fine one, says guest {i}" for i in range(40)], "text"),
        ([f"这是第{i}个很好的房间{i % 3}" for i in range(40)], "text"),
    ],
)
def test_a_columns_kind_comes_from_its_values(cells, kind):
    assert adapted(cells).columns_["x"].kind == kind


@pytest.mark.parametrize(
    "pattern",
    [
        *["%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%Y%m%d", "%Y年%m月%d日", "%d/%m/%Y", "%m/%d/%Y"],
        *["%d.%m.%Y", "%d.%m.%y", "%m/%d/%y", "%d-%b-%y", "%d %B %Y", "%b %dth, %Y", "%d%b%Y"],
        *["%a, %d %b %Y %H:%M:%S", "%Y-%m-%dT%H:%M:%S.%f", "%m/%d/%Y %I:%M:%S %p"],
        *["%Y%m%d%H%M%S", "%Y%m%dT%H%M%S", "%a %b %d %H:%M:%S %Y", "%Y-%m-%d %H:%M:%S,000"],
    ],
)
def test_dates_are_read_however_they_are_written(pattern):
    moments = DAYS + pd.Timedelta("13:04:05") * int("%M" in pattern)
    cells = through_csv(frame(moments.strftime(pattern))).x
    table = adapted(cells)
    assert read(table, cells) == read(table, moments) == moments.tolist()
    assert [read(table, [one])[0] for one in cells[:6]] == moments[:6].tolist()


MONTHS = pd.date_range("2022-01", periods=30, freq="MS")
MONDAYS = pd.date_range("2020-12-21", periods=30, freq="7D")
GERMAN = "Jan Feb Mrz Apr Mai Jun Jul Aug Sep Okt Nov Dez"


@pytest.mark.parametrize(
    ("cells", "kind", "days"),
    [
        (MONTHS.strftime("%b-%y"), None, MONTHS),
        (MONTHS.strftime("%Y%m"), "date", MONTHS),
        (MONDAYS.strftime("%G-W%V"), None, MONDAYS),
        (DAYS.strftime("%d%m%Y"), "%d%m%Y", DAYS),
        ([f"{d.day}. {GERMAN.split()[d.month - 1]} {d.year}" for d in DAYS], None, DAYS),
        ([*DAYS[:45].astype(str), *(DAYS[45:] - pd.Timestamp("1899-12-30")).days], None, DAYS),
    ],
)
def test_a_spreadsheets_months_weeks_and_days_are_dates(cells, kind, days):
    cells = through_csv(frame(cells)).x
    assert read(adapted(cells, kind), cells) == days.tolist()


def test_a_format_that_the_cells_contradict_is_refused():
    with pytest.raises(ValueError, match="not written as '%m/%d/%Y'"):
        adapted(DAYS.strftime("%d/%m/%Y"), "%m/%d/%Y")


def test_a_later_cell_is_converted_to_the_unit_of_training():
    assert read(adapted(["2 kg", "3 kg"]), ["500 g", "4"]) == [0.5, 4]
    assert read(adapted(pd.to_timedelta([1, 2], "D")), ["06:00:00"]) == [0.25]
    assert read(adapted(["1.234.567,5", "20.000"]), [950]) == [950]


@pytest.mark.parametrize("kind", [None, "%d/%m/%y"])
@pytest.mark.parametrize(("first", "last"), [("1935", "2005"), ("1962", "1965"), ("2020", "2035")])
def test_years_of_two_digits_get_the_centuries_that_keep_them_together(first, last, kind):
    days = pd.date_range(first, last, freq="97D")
    cells = days.strftime("%d/%m/%y")
    assert read(adapted(cells[:-4], kind), cells) == days.tolist()


@pytest.mark.parametrize("frequency", ["M", "Q", "Y"])
def test_periods_are_their_first_days_also_in_a_file(frequency):
    periods = pd.period_range("2020-01", periods=9, freq=frequency)
    later = through_csv(frame(periods)).x
    assert read(adapted(periods), later) == periods.to_timestamp().tolist()


def test_numbers_in_a_column_of_dates_are_json_or_a_spreadsheets():
    table, seconds = adapted(DAYS), (DAYS - pd.Timestamp(0)).total_seconds().astype(int)
    for numbers in (seconds, seconds * 1000, (DAYS - pd.Timestamp("1899-12-30")).days):
        assert read(table, numbers) == read(adapted(numbers, "date"), numbers) == DAYS.tolist()


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x,
        lambda x: x.astype(object),
        lambda x: through_csv(frame(x)).x,
        lambda x: x.dt.strftime("%d %b %Y %H:%M %z"),
        lambda x: x.dt.tz_convert("dateutil/America/New_York"),
    ],
)
def test_the_same_instants_are_read_on_the_clock_of_training_in_any_zone(convert):
    local = pd.Series(DAYS.tz_localize("America/New_York"))
    table, utc = adapted(convert(local)), local.dt.tz_convert("UTC")
    records = json.loads(frame(local).to_json(orient="records", date_format="iso"))
    for later in (local, utc, DAYS, utc.dt.tz_convert("Asia/Tokyo").astype(str)):
        assert read(table, later) == DAYS.tolist()
    in_polars = pl.DataFrame({"x": utc.tolist()})
    assert table(records).tolist() == table(in_polars).tolist() == table(frame(DAYS)).tolist()


@pytest.mark.parametrize(
    "codes",
    [
        ["01", "02", "03", "2A"],
        ["1.10", "1.2", "2.0", "beta"],
        ["TRUE", "FALSE", "MAYBE"],
        ["1E5", "+7", "-0.50", "x"],
        ["9007199254740993", "9007199254740992", "x"],
        ["NA", "EU", "AS"],
        ["None", "1", "2", "many"],
    ],
)
def test_a_code_keeps_its_level_when_a_later_file_reads_it_otherwise(codes):
    table = adapted(codes * 3)
    for later in (codes[:-1], codes[:1], codes):
        assert read(table, through_csv(frame(later)).x) == later


def test_a_long_file_that_pandas_read_in_parts_has_each_code_once():
    assert adapted([1, 2, "01", "02", "2A"] * 3).columns_["x"].levels == ["01", "02", "2A"]


def test_spellings_merge_unless_the_target_tells_them_apart():
    rng = np.random.default_rng(0)
    towns = rng.choice(["Bath", "Bath", "BATH", " Bath", "New York", "new  york", "Köln"], 600)
    genes = rng.choice(["AA", "Aa", "aa"], 600)
    X = pd.DataFrame(
        {"town": towns, "gene": np.where(np.arange(600) % 9, genes, np.char.add(genes, " "))}
    )
    X["size"] = rng.normal(size=600)
    # The gene's effect is too small to show before that of the size is taken away.
    y = 50 * X["size"] + (genes == "AA") - 1.0 * (genes == "aa") + rng.normal(size=600)
    for target in (y, None):
        columns = Table().adapt(X, target=target).columns_
        assert columns["gene"].levels == ["AA", "Aa", "aa"]
        assert len(columns["town"].levels) == 3
    assert len(Table().adapt(X, target=X["size"]).columns_["gene"].levels) == 1
    by_case = Table().adapt(X, target=np.where(towns == "BATH", "loud", "calm"))
    assert {"BATH", "Bath"} < set(by_case.columns_["town"].levels)


def test_spellings_of_one_number_are_codes_if_the_target_tells_them_apart():
    versions = np.array(["1.1", "1.10", "1.2"] * 20)
    assert adapted(versions, target=versions == "1.10").columns_["x"].kind == "category"
    assert adapted(versions, target=versions == "1.2").columns_["x"].kind == "number"


def test_an_unseen_spelling_goes_to_the_one_level_that_it_equals():
    table = adapted(["AA", "Aa", "Bath", "Köln", None] * 3)
    later = ["Aa", " Aa", "aA", "BATH\u00a0", "Ko\u0308ln", "Derry", "", "N/A", "0"]
    expected = ["Aa", "Aa", "unknown", "Bath", "Köln", "unknown", None, None, "unknown"]
    assert read(table, later) == expected


def houses(count=40):
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "area": np.where(np.arange(count) % 7, rng.normal(90, 20, count), NAN),
            "town": np.resize(["Ayr", "Ayr", "Ayr", "Bath", "Bath", "Cork"], count),
            "id": [f"h{i}" for i in range(count)],
            "zip": np.resize([1, 1, 2], count),
        }
    )


def test_the_matrix_is_scikit_learns_scaling_and_one_hot_encoding():
    X, table = houses(), Table({"zip": "category"})
    area = np.nan_to_num(StandardScaler().fit_transform(X[["area"]]))
    hot = OneHotEncoder(sparse_output=False).fit_transform(X[["town", "zip"]])
    expected = np.hstack([area, X[["area"]].isna(), hot])
    np.testing.assert_allclose(table.adapt(X)(X), expected, atol=1e-6)
    assert table.width == expected.shape[1]


def test_ids_serve_one_embedding_and_an_unknown_level_is_0():
    table = Table({"zip": "category"}, "ids").adapt(houses())
    numbers, ids = table(houses(6).assign(zip=[1, 2, 3, 1, 1, 1]))
    assert ids.T.tolist() == [[1, 1, 1, 2, 2, 3], [4, 5, 0, 4, 4, 4]]
    assert (numbers.shape[1], table.n_categories, table.n_ids) == (table.width, 2, 6)


def test_a_cycle_is_encoded_only_if_training_spans_it_twice():
    widths = [adapted(pd.date_range("2020", periods=n)).width for n in (10, 90, 800)]
    assert widths == [1, 3, 5]


def test_columns_say_what_was_read_and_print_as_a_table():
    X = houses().assign(
        area=lambda X: X.area.astype(object).mask(X.index == 1, "?"), one=1, no=None
    )
    assert str(Table({"zip": "ignore"}).adapt(X).columns_).splitlines() == [
        "column  kind      missing  unparsed  levels  used  reason",
        "area    number    7        1                 yes   cells such as '?' count as missing",
        "town    category  0        0         3       yes",
        "id      category  0        0                 no    every value is unique",
        "zip     ignore    0        0                 no    column_types says so",
        "one     number    0        0                 no    it has one value",
        "no      ignore    40       0                 no    it has no values",
    ]


@pytest.mark.parametrize(
    "convert",
    [
        lambda X: X[X.columns[::-1]].assign(extra=[[1]] * len(X)).drop(columns="id"),
        lambda X: X.rename(columns=lambda name: f"\ufeff{name.upper()} "),
        lambda X: X.to_dict("records"),
        lambda X: X.to_dict("list"),
        lambda X: X.to_numpy(),
        lambda X: X.to_numpy().tolist(),
        lambda X: X.astype("category"),
        lambda X: X.convert_dtypes(),
        lambda X: pl.DataFrame(X.to_dict("list")),
    ],
)
def test_columns_go_by_name_in_any_kind_of_table(convert):
    table = Table().adapt(houses())
    torch.testing.assert_close(table(convert(houses())), table(houses()), rtol=0, atol=0)


def test_numbers_as_names_are_names_but_an_array_has_none():
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(9, 3)))
    turned = X[[2, 0, 1]]
    assert Table().adapt(X)(turned).tolist() == Table().adapt(X)(X).tolist()
    assert Table().adapt(turned.to_numpy())(turned).tolist() == Table().adapt(turned)(X).tolist()


@pytest.mark.parametrize(
    ("types", "later", "message"),
    [
        (None, houses().rename(columns={"area": "aera"}), r"lacks the columns \['area'\].*'aera'"),
        (None, houses()[["area", "area", "town", "zip"]], "Several columns are named 'area'"),
        (None, houses().to_numpy()[:, :3], "3 features.* 4"),
        ({"twon": "category"}, None, "names 'twon'.*'town'"),
        ({"town": "categorical"}, None, "'categorical'.*'category'"),
        ({"town": "number"}, None, "'town'.*none of its cells.*'Ayr'"),
        ({"town": "%d/%m/%Y"}, None, "'town'.*none of its cells"),
        (dict.fromkeys(houses(), "ignore"), None, "no column to learn from"),
    ],
)
def test_a_wrong_name_or_type_is_refused(types, later, message):
    with pytest.raises(ValueError, match=message):
        Table(types).adapt(houses())(later)


def test_batches_adapt_as_the_whole_table_does_and_the_state_is_plain_data():
    X = houses().assign(day=[datetime.date(2024, 1, 1 + i % 28) for i in range(40)])
    whole, table = Table().adapt(X), Table()
    table.load_state_dict(Table().adapt(X[i : i + 7] for i in range(0, 40, 7)).state_dict())
    assert table(X).tolist() == whole(X).tolist()
    assert b"pandas" not in pickle.dumps(whole)


@pytest.mark.slow
def test_pandas_is_imported_on_first_use():
    script = "import sys, kerastorch.preprocessing as p; p.Table(); print('pandas' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
