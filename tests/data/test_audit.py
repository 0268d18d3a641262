import numpy as np
import pandas as pd
import pytest
from threshold_cohorts import followed

import mcicjm as jm


@pytest.fixture(scope="module")
def clean():
    return followed(np.random.default_rng(3), 200, noise=0.2, digits=4)


def checks(*tables, **options):
    return jm.audit(jm.Cohort(*tables, **options)).set_index("check")


@pytest.mark.parametrize("seed", range(8))
def test_clean_cohorts_give_nothing(seed):
    rng = np.random.default_rng(seed)
    subjects, visits = followed(rng, 150, link=seed % 3, jitter=0.04 * (seed % 2), digits=4)
    visits["rounded"] = (visits["psa"] * 20).round(1)
    visits["count"] = rng.poisson(2, len(visits))
    visits["note"] = "free text"
    found = jm.audit(jm.Cohort(subjects, visits))
    assert found.empty
    assert repr(found) == "The audit found nothing."
    assert repr(found) in found._repr_html_()


def test_piles(clean, caplog):
    subjects, visits = clean
    halved = visits.assign(psa=visits["psa"].mask(visits["psa"] < 0.05, 0.025))
    found = checks(subjects, halved)
    assert list(found.index) == ["pile of low values"]
    assert f"{(visits['psa'] < 0.05).sum()} of" in found["finding"].item()
    jm.JointModel({"psa": jm.Marker("log(psa) ~ time")}).prior_table(jm.Cohort(subjects, halved))
    assert "exactly 0.025" in caplog.text
    assert checks(subjects, halved, limits={"psa": {"lower": 0.05}}).empty


def test_limits_that_change(clean):
    subjects, visits = clean
    options = {"limits": {"psa": {"lower": "lod"}}}
    later = visits.assign(lod=np.where(visits["time"] < 2.2, 0.1, 0.03))
    assert "falls over follow-up" in checks(subjects, later, **options)["finding"].item()
    by_centre = visits.assign(lod=np.where(visits["id"] % 2, 0.1, 0.03))
    assert checks(subjects, by_centre, **options).empty
    halved = later.assign(psa=later["psa"].mask(later["psa"] < later["lod"], later["lod"] / 2))
    assert "limit changes over time" in checks(subjects, halved).index


def test_limits_that_change_with_the_calendar(clean):
    subjects, visits = clean

    def date(table):
        days = table["id"] * 30 + (table["time"] * 365).round()
        return pd.Timestamp("2000-01-01") + pd.to_timedelta(days, "D")

    people = subjects[["id"]].assign(start=date(subjects.assign(time=0)), last=date(subjects))
    dated = visits[["id", "psa"]].assign(date=date(visits))
    dated["lod"] = np.where(dated["date"].dt.year < 2010, 0.1, 0.03)
    cohort = jm.Cohort.from_dates(
        people, dated, origin="start", last_seen="last", limits={"psa": {"lower": "lod"}}
    )
    assert "falls over calendar" in jm.audit(cohort)["finding"].item()


def test_a_change_of_unit(clean):
    subjects, visits = clean
    factor = np.where((visits["id"] < 30) & (visits["time"] > 1.7), 17.1, 1)
    found = checks(subjects, visits.assign(psa=visits["psa"] * factor))
    assert list(found.index) == ["jump like a change of unit"]
    assert 15 <= found["subjects"].item() <= 30


def test_visits_that_quicken(clean):
    subjects, visits = clean
    quiet = visits.groupby("id")["psa"].transform(lambda psa: psa.shift().fillna(0) < 0.1)
    skipped = quiet & (visits.groupby("id").cumcount() % 2 == 1)
    found = checks(subjects, visits[~skipped])
    assert "After the highest third" in found.loc["visits follow the marker", "finding"]


def test_events_on_the_day_of_a_reading(clean):
    subjects, visits = followed(np.random.default_rng(5), 200, link=1.0, at_visits=True, digits=4)
    found = checks(subjects, visits, unit="years")
    assert list(found.index) == ["events on the day of a reading"]
    assert found["subjects"].item() == (subjects["status"] == "death").sum()
    assert checks(subjects.assign(time=subjects["time"] + 0.01), visits, unit="years").empty
    daily = (table.assign(time=2 * table["time"]) for table in (subjects, visits))
    assert checks(*daily, unit="days").empty
    exams = subjects[["id", "time"]].assign(positive=subjects["status"] == "death")
    assert checks(subjects, visits, exams).empty
    rule = jm.Threshold("psa", 0.2, dating="confirmation")
    derived = jm.derive_endpoint(jm.Cohort(*clean), rule, "recurrence")
    assert jm.audit(derived).empty
    assert "'recurrence'" in checks(derived.subjects, derived.measurements)["finding"].item()


def test_reversals_and_codes_print_whole_and_as_text(clean):
    subjects = clean[0].assign(**{"<b>site": clean[0]["id"] % 4, "female": clean[0]["id"] % 2})
    exams = pd.DataFrame({"id": [0, 0, 1, 1], "time": [0.1, 0.2] * 2, "positive": [1, 0, 0, 1]})
    found = jm.audit(jm.Cohort(subjects, None, exams, after_exit="drop"))
    assert found[["check", "column", "subjects"]].to_numpy().tolist() == [
        ["positive, then negative", "positive", 1],
        ["integer codes", "<b>site", 200],
    ]
    assert "Ordinal family." in repr(found)
    assert "&lt;b&gt;site" in found._repr_html_()


def test_pbc():
    found = jm.audit(jm.Cohort(*jm.datasets.load_pbc()))
    assert found[["check", "column"]].to_numpy().tolist() == [["integer codes", "stage"]]
