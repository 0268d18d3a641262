"""Files as spreadsheets and people write them, which could pass for something else."""

import io

import pandas as pd
import pytest
from hardening import study

import mcicjm as jm

SUBJECTS, VISITS, EXAMS = study.tables()


def column_of(cells):
    subjects = pd.DataFrame({"id": range(len(cells)), "x": cells})
    return jm.Cohort(subjects).column("subjects", "x")


@pytest.mark.parametrize("form", ["({})", "{}-", "\u2013{}", "~{}", "{}*"])
@pytest.mark.parametrize("plain", [[], ["2.5"]])
def test_numbers_with_unusual_signs_do_not_become_a_category(form, plain):
    with pytest.raises(jm.DataError, match=r"not numbers.*as in -1\.5"):
        column_of([form.format(x) for x in (0.75, 1.5, 12.25)] + plain)


@pytest.mark.parametrize("form", ["({})", "{}-", "\u2013{}"])
def test_nor_do_negative_whole_numbers(form):
    with pytest.raises(jm.DataError, match="not numbers"):
        column_of([form.format(x) for x in (3, 1, 12)])


@pytest.mark.parametrize(
    "labels",
    [
        ["1+", "2+", "3+"],
        ["3+4", "4+3"],
        ["C61.9", "I21.4"],
        ["<0.5", ">=0.5", ">0.5"],
        ["0-4", "5-9"],
    ],
)
def test_labels_with_digits_stay_labels(labels):
    assert column_of(labels).tolist() == labels


@pytest.mark.parametrize(
    "pasted",
    [
        "<b>St Mary</b>&nbsp;",
        "**St Mary**",
        "St  Mary",
        "St Mary\u200b",
        "\x1b[32mSt Mary\x1b[0m",
        "St Mary\nmoved in May",
        "St Mary\tward 2",
    ],
)
def test_a_pasted_label_does_not_become_a_level_of_its_own(pasted):
    with pytest.raises(jm.DataError, match=r"differ only by|inside a label"):
        column_of(["St Mary", "Royal", "St Mary", pasted])


@pytest.mark.parametrize("table", range(3))
@pytest.mark.parametrize(
    "as_numbers",
    [
        lambda dates: (dates - pd.Timestamp("1899-12-30")).dt.days,
        lambda dates: dates.dt.strftime("%Y%m%d").astype(int),
    ],
    ids=["day numbers", "digits"],
)
def test_dates_held_as_numbers_do_not_become_1970(table, as_numbers):
    tables = list(study.dated(study.tables()))
    numbers = as_numbers(tables[table]["date"])
    for column in (numbers, pd.to_datetime(numbers), pd.to_datetime(numbers).astype(object)):
        tables[table] = tables[table].assign(date=column)
        with pytest.raises(jm.DataError, match=r"\['date'\].*origin=\"1899-12-30\".*%Y%m%d"):
            jm.Cohort.from_dates(*tables, **study.DATES)


def test_the_first_day_of_1970_is_a_date():
    dates = {"start": pd.Timestamp("1970-01-01"), "end": pd.Timestamp("1970-01-11")}
    subjects = pd.DataFrame({"id": [1], **dates})
    cohort = jm.Cohort.from_dates(subjects, origin="start", last_seen="end", unit="days")
    assert cohort.exit_time.tolist() == [10]


@pytest.mark.parametrize("above", ["Visits\n", "Visits,,\n\n", "Who,What,\n", "sep=,\n"])
def test_lines_above_the_header_are_named_as_the_cause(above):
    visits = pd.read_csv(io.StringIO(above + VISITS.to_csv(index=False)))
    with pytest.raises(
        jm.DataError, match=r"^measurements has its column names in a row.*skiprows"
    ):
        jm.Cohort(SUBJECTS, visits, EXAMS)


def test_a_header_in_words_is_suggested_before_a_similar_name():
    subjects = SUBJECTS.assign(**{"Log Psad": 1.0, "log2_psa": 1.0})
    with pytest.raises(jm.DataError, match="Did you mean 'Log Psad'"):
        jm.Cohort(subjects).variable("log_psad")
