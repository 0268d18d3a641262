"""Trouble put to the functions that take bare tables: cohorts' makers, profiles and scores."""

import functools
import io

import numpy as np
import pandas as pd
import pytest
from hardening import study
from hardening.calls import FEW, assert_same, ax
from hardening.study import changed

import mcicjm as jm
from mcicjm import plots

REFUSAL = (jm.DataError, jm.ModelError)


@functools.cache
def fitted():
    cohort = jm.Cohort(*study.tables(), unit="years")
    return study.made_up_fit(cohort, draws=2), cohort


def with_intervals():
    subjects, visits, _ = study.tables()
    found = subjects["time"].where(subjects["status"] == "progression")
    return subjects.assign(left=subjects["time"] / 3, right=found), visits


def merged():
    subjects, visits, exams = study.tables()
    return subjects.rename(columns={"time": "end"}).merge(visits, how="left"), exams


def in_episodes():
    subjects, visits, exams = study.tables()
    early = subjects.assign(start=0.0, time=subjects["time"] / 2, status="censored", dose=0.0)
    late = subjects.assign(start=subjects["time"] / 2, dose=1.0)
    return pd.concat([early, late], ignore_index=True), visits, exams


def simulated(subjects, visits):
    return jm.simulate(fitted()[0], subjects, visits=visits, exams=[1], random_seed=0).cohort


# Each way of making a cohort: its tables, and the call.
MAKERS = {
    "Cohort": (study.tables, jm.Cohort),
    "Cohort.from_dates": (
        lambda: study.dated(study.tables()),
        functools.partial(jm.Cohort.from_dates, **study.DATES),
    ),
    "Cohort.from_intervals": (
        with_intervals,
        functools.partial(jm.Cohort.from_intervals, event="progression"),
    ),
    "Cohort.from_table": (merged, functools.partial(jm.Cohort.from_table, exit_time="end")),
    "Cohort.from_episodes": (in_episodes, functools.partial(jm.Cohort.from_episodes, stop="time")),
    "simulate": (lambda: study.tables()[:2], simulated),
}
OF_PROFILES = {
    "baseline_hazard": lambda fit, profile: jm.baseline_hazard(fit, profile, [1, 2]),
    "cumulative_incidence": lambda fit, profile: jm.cumulative_incidence(fit, profile, [2], **FEW),
    "mean_trajectory": lambda fit, profile: jm.mean_trajectory(fit, profile, [1, 2]),
    "plots.baseline_hazard": lambda fit, p: plots.baseline_hazard(fit, p, [1, 2], ax=ax()),
    "plots.mean_trajectory": lambda fit, p: plots.mean_trajectory(fit, p, [1, 2], ax=ax()),
}
OF_SCORES = {
    "accuracy": jm.accuracy,
    "calibration": lambda scores: jm.calibration(scores, groups=2),
    "decision_curve": jm.decision_curve,
    "roc": jm.roc,
    "plots.calibration": lambda scores: plots.calibration(scores, groups=2, ax=ax()),
    "plots.decision_curve": lambda scores: plots.decision_curve(scores, ax=ax()),
    "plots.roc": lambda scores: plots.roc(scores, ax=ax()),
}
OF_RESULTS = {"plots.frontier": plots.frontier, "plots.predictive_check": plots.predictive_check}
OTHERS = {*MAKERS, *OF_PROFILES, *OF_SCORES, *OF_RESULTS} - {"Cohort"}


def reread(table, **written):
    return pd.read_csv(io.StringIO(table.to_csv(index=False, **written)))


def when(table):
    return "time" if "time" in table else "date"


def but_dates(table, convert):
    dates = table.select_dtypes("datetime")
    return convert(table.drop(columns=dates.columns)).join(dates)


RESTATED = {
    "shuffled": lambda t: t.sample(frac=1, random_state=0).sample(frac=1, axis=1, random_state=0),
    "empty rows, more columns": lambda t: t.reindex(range(-2, len(t))).assign(note=None),
    "ids in the index": lambda t: t.set_index("id"),
    "categorical ids": lambda t: t.astype({"id": "category"}),
    "text ids": lambda t: t.assign(id=[f"é {id:02d}" for id in t["id"]]),
    "objects": lambda t: t.astype(object),
    "nullable": lambda t: t.convert_dtypes(),
    "Arrow": lambda t: t.convert_dtypes(dtype_backend="pyarrow"),
    "numbers as text": lambda t: but_dates(t, lambda x: x.astype(str)).astype({"id": int}),
}


@pytest.mark.parametrize("maker", MAKERS)
@pytest.mark.parametrize("way", RESTATED)
def test_restated_tables_make_the_same_cohort(maker, way):
    tables, make = MAKERS[maker]
    assert_same(make(*map(RESTATED[way], tables())), make(*tables()))


# What is done to the subjects and the measurements, and what the refusal says.
SPOILT = {
    "an id twice": (lambda s, m: (pd.concat([s, s[2:3]]), m), r"repeats an id.*\(id 3\)"),
    "an id absent": (lambda s, m: (s[s["id"] != 3], m), r"not in subjects.*\(id 3\)"),
    "ids spelt otherwise": (
        lambda s, m: (s, m.assign(id=[f"{id:03d}" for id in m["id"]])),
        "leading zeros",
    ),
    "one column": (lambda s, m: (s, reread(m, sep=";")), "sep=';'"),
    "a gap in time": (lambda s, m: (s, changed(m, when(m), None)), r"missing.*\(id 3\)"),
    "decimal commas": (lambda s, m: (s, changed(m, when(m), "1,5")), "decimal=|pd.to_datetime"),
    "dates as text": (lambda s, m: (s, m.assign(**{when(m): "2020-01-31"})), "pd.to_datetime"),
    "a file's name": (lambda s, m: ("subjects.csv", m), "pd.read_csv"),
}


# Their first tables have several rows for a subject. tests/data/test_shapes.py spoils those.
OF_ROWS = ["Cohort.from_table", "Cohort.from_episodes"]


@pytest.mark.parametrize(
    ("maker", "trouble"),
    [(m, t) for m in MAKERS for t in SPOILT if not (m in OF_ROWS and t == "an id twice")],
)
def test_spoilt_tables_are_refused(maker, trouble):
    (tables, make), (spoil, message) = MAKERS[maker], SPOILT[trouble]
    subjects, visits, *exams = tables()
    with pytest.raises(jm.DataError, match=message):
        make(*spoil(subjects, visits), *exams)


@pytest.mark.parametrize("maker", [name for name in MAKERS if name not in ("simulate", *OF_ROWS)])
def test_rows_after_the_end_are_refused_or_counted(maker):
    tables, make = MAKERS[maker]
    subjects, visits, *exams = tables()
    column, end = when(visits), subjects[when(subjects)][0]
    after = end + (1 if column == "time" else pd.Timedelta(days=1))
    visits = pd.concat([visits, pd.DataFrame({"id": 1, column: [end, after], "psa": 1.0})])
    with pytest.raises(jm.DataError, match=r'\(id 1\).*after_exit="drop"'):
        make(subjects, visits, *exams)
    with pytest.raises(jm.DataError, match="Did you mean 'drop'"):
        make(subjects, visits, *exams, after_exit="dorp")
    cohort = make(subjects, visits, *exams, after_exit="drop")
    assert len(cohort.visit_time) == len(visits) - 1
    assert any("Dropped 1 measurement" in note for note in cohort.notes)


@pytest.mark.parametrize("maker", ["Cohort", "Cohort.from_dates"])
def test_an_exam_with_no_result_or_a_strange_one(maker):
    tables, make = MAKERS[maker]
    *others, exams = tables()
    with pytest.raises(jm.DataError, match="'unclear'"):
        make(*others, changed(exams, "positive", "unclear"))
    with pytest.raises(jm.DataError, match='missing_result="skip"'):
        make(*others, changed(exams, "positive", None))
    notes = make(*others, changed(exams, "positive", None), missing_result="skip").notes
    assert any("Skipped 2 exams" in note and "treatment: 2" in note for note in notes)


@pytest.mark.parametrize("maker", ["Cohort", "Cohort.from_intervals"])
def test_status_codes_need_their_meaning(maker):
    (tables, make), codes = MAKERS[maker], dict(enumerate(["censored", "progression", "treatment"]))
    subjects, *others = tables()
    coded = subjects.assign(status=subjects["status"].map({v: k for k, v in codes.items()}))
    with pytest.raises(jm.DataError, match="codes="):
        make(coded, *others)
    assert_same(make(coded, *others, codes=codes), make(subjects, *others))


PROFILES = pd.DataFrame({"age": [55.0, 70.0], "sex": ["m", "m"]})


@pytest.mark.parametrize("name", OF_PROFILES)
def test_profiles(name):
    ask = functools.partial(OF_PROFILES[name], fitted()[0])
    restated = PROFILES.convert_dtypes()[["sex", "age"]].assign(sex=pd.Categorical([" M", "m"]))
    assert_same(ask(restated), ask(PROFILES))
    for column, value, message in [
        ("sex", "x", "has not seen"),
        ("age", np.inf, "finite number"),
        ("age", np.nan, "finite number"),
        ("age", "61,5", "finite number"),
        ("age", "<50", "finite number"),
        ("Age", 60, "Did you mean 'age'"),
    ]:
        with pytest.raises(jm.DataError, match=message):
            ask(PROFILES.assign(**{column: value}))


@functools.cache
def scores():
    return jm.score_risks(*fitted(), 1, [4], **FEW)


@pytest.mark.parametrize("name", OF_SCORES)
def test_scores(name):
    measure, table = OF_SCORES[name], scores()
    shuffled = table.sample(frac=1, random_state=0).sort_values("event", kind="stable")
    shuffled = shuffled.assign(id="é " + shuffled["id"].astype(str), note="any")
    for restated in (shuffled.convert_dtypes(), shuffled.astype({"risk": str, "case": object})):
        assert_same(measure(restated), measure(table))
    for spoilt in (
        changed(table, "risk", np.nan),
        changed(table, "risk", "0,5"),
        changed(table, "case", 2),
        changed(table, "id", None),
        table.drop(columns="case"),
        reread(table, sep=";"),
        table[:0],
    ):
        with pytest.raises(REFUSAL, match="risk"):
            measure(spoilt)


@pytest.mark.parametrize("name", OF_RESULTS)
def test_a_table_of_another_kind_is_refused(name):
    with pytest.raises(REFUSAL, match=r"exam_frontier|predictive_check"):
        OF_RESULTS[name](study.tables()[0], ax=ax())
