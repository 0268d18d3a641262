"""What must hold for any cohort, tried on seeded random ones."""

import functools

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hardening import study
from numpy.testing import assert_allclose

import mcicjm as jm

SEEDS = [1, 2]
IDS = {
    "text": lambda number: f"é {number}",
    "long integers": lambda number: 2**60 + number,
    "floats": lambda number: number / 4,
}


def answers(fit, cohort, ids=None, year=1.0):
    """Tables by question, in years and under the ids 1, 2, ..."""
    few = {"samples": 32}
    start, times = 1.5 * year, np.array([2.5, 4]) * year
    score = jm.held_out_score(fit, cohort, **few).elpd_i.to_numpy()
    exact = (cohort.status == "treatment") * np.log(year)
    plans = jm.plan_exams(fit, cohort, start, threshold=0.1, until=5 * year, every=year / 2, **few)
    plans["times"] = [np.sum(np.square(np.divide(own, year))) for own in plans["times"]]
    tables = {
        "likelihood": pd.DataFrame({"id": cohort.ids, "log_likelihood": score + exact}),
        "risks": jm.predict_risk(fit, cohort, start, times, **few),
        "markers": jm.predict_marker(fit, cohort, start, times, **few),
        "hidden": jm.undetected_risk(fit, cohort, start, **few).filter(["id", "risk"]),
        "plans": plans.drop(columns="risks"),
        "scores": jm.score_risks(fit, cohort, start, times, **few).drop(columns="log_score"),
        "exams": jm.score_exams(fit, cohort, **few),
    }
    for name, table in tables.items():
        timed = table.filter(["time", "landmark", "until", "delay", "exam_time"]).columns
        table[timed] = table[timed] / year
        table["id"] = [id if ids is None else ids[id] for id in table["id"]]
        tables[name] = table.sort_values("id", kind="stable", ignore_index=True)
    return tables


@functools.cache
def plain(seed):
    cohort = jm.Cohort(*study.tables(seed))
    fit = study.model().at(study.values(), cohort)
    return fit, cohort, answers(fit, cohort)


def assert_equal(found, expected, tolerance):
    for name, table in found.items():
        wanted = expected[name][expected[name]["id"].isin(found["likelihood"]["id"])]
        pd.testing.assert_frame_equal(
            table, wanted.reset_index(drop=True), rtol=tolerance, atol=tolerance, obj=name
        )


@pytest.mark.parametrize(
    ("seed", "kind", "year"), [(1, "text", 365.25), (2, "long integers", 12.0)]
)
def test_the_order_of_rows_the_type_of_id_and_the_unit_of_time_make_no_difference(seed, kind, year):
    rng = np.random.default_rng(seed)
    new = {id: IDS[kind](int(k)) for id, k in enumerate(rng.permutation(study.N), 1)}
    tables = [t.sample(frac=1, random_state=rng) for t in study.tables(seed)]
    cohort = jm.Cohort(*(t.assign(id=t["id"].map(new), time=t["time"] * year) for t in tables))
    fit = study.model(year).at(study.values(year), cohort)
    found = answers(fit, cohort, {given: id for id, given in new.items()}, year)
    assert_equal(found, plain(seed)[2], 1e-6)


def test_the_other_subjects_make_no_difference():
    fit, cohort, whole = plain(2)
    some = cohort.take(np.random.default_rng(2).permutation(study.N)[:3])
    # Who was a case is learnt from the whole cohort, unlike any prediction.
    found, whole = (
        tables | {"scores": tables["scores"].drop(columns=["case", "censoring_weight"])}
        for tables in (answers(fit, some), whole)
    )
    assert_equal(found, whole, 1e-9)


@pytest.mark.parametrize("seed", range(4))
def test_probabilities_sum_to_one(seed):
    rng, cohort = np.random.default_rng(seed), jm.Cohort(*study.tables(seed))
    values = study.values() | {
        ("progression", "log_rate"): rng.uniform(-5, 0),
        ("progression", "shape"): rng.uniform(0.6, 2),
        ("progression", "sensitivity"): rng.uniform(0.3, 1),
        ("treatment", "log_rate"): rng.uniform(-5, -1),
    }
    fit, landmark = study.model().at(values, cohort), rng.uniform(0, 2.5)
    times = np.sort(rng.uniform(landmark, 6, 4))
    for options in ({"kind": "first"}, {"kind": "observed", "exams": [3, 4.5]}):
        risks = jm.predict_risk(fit, cohort, landmark, times, samples=32, **options)
        groups = risks.groupby(["id", "time"])
        assert groups.ngroups == study.N * len(times)
        assert_allclose(groups["risk"].sum() + groups["event_free"].first(), 1, atol=1e-9)
        assert risks["risk"].between(0, 1).all()
        assert (risks.groupby(["id", "event"])["risk"].diff().dropna() >= -1e-12).all()


@pytest.mark.parametrize("seed", SEEDS)
def test_the_likelihoods_of_all_exam_results_sum_to_one(seed):
    rng = np.random.default_rng(seed)
    times, count = np.sort(rng.uniform(0.2, 5, 3)), 8
    exams = pd.DataFrame(
        [(id, time, id >> k & 1) for id in range(count) for k, time in enumerate(times)],
        columns=["id", "time", "positive"],
    )
    cohort = jm.Cohort(
        pd.DataFrame({"id": range(count), "time": 5.0, "status": "censored"}), None, exams
    )
    accuracy = dict(zip(["sensitivity", "specificity"], rng.uniform(0.5, 1, 2), strict=True))
    event = jm.HiddenEvent(
        "1", jm.Weibull(), prevalence=rng.uniform(0, 0.3), after_positive="continue", **accuracy
    )
    values = {("onset", "log_rate"): rng.normal(-2), ("onset", "shape"): rng.uniform(0.7, 2)}
    fit = jm.JointModel(events={"onset": event}).at(values, cohort)
    assert np.exp(jm.held_out_score(fit, cohort).elpd_i).sum() == pytest.approx(1, abs=1e-9)


@pytest.mark.parametrize(("seed", "kind"), list(enumerate(IDS)))
def test_saving_and_loading_changes_nothing(seed, kind, tmp_path):
    cohort = jm.Cohort(*(t.assign(id=t["id"].map(IDS[kind])) for t in study.tables(seed)))
    fit = study.made_up_fit(cohort, draws=2)
    jm.save(fit, tmp_path / "fit.nc")
    loaded = jm.load(tmp_path / "fit.nc")
    xr.testing.assert_identical(loaded, fit)
    for ask in (
        lambda idata: jm.predict_risk(idata, cohort, 1, [3], samples=16),
        lambda idata: jm.fitted_trajectories(idata, cohort, [1.0]),
        jm.random_effects,
    ):
        pd.testing.assert_frame_equal(ask(loaded), ask(fit), check_exact=True)
