"""Inverse censoring weights against a peer, Aalen and Johansen's estimate, and the jackknife."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import mcicjm as jm
from mcicjm.evaluation.scores import estimates, judging

LONG = jm.Cohort(pd.DataFrame({"id": [0, 1], "time": 20.0, "x": [0.0, 1.0]}))


def chosen(*names, effect=0.8):
    model = jm.JointModel(events=dict.fromkeys(names, jm.Event("x", jm.Exponential())))
    values = {(name, "log_rate"): -2.0 for name in names}
    return model.at(values | {(name, "x"): effect for name in names}, LONG)


def subjects(n, seed, leaving=0.0, step=None):
    """Two causes. ``leaving`` is the effect of x on censoring, and ``step`` makes ties."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=n)
    times = rng.exponential(size=(3, n)) / np.exp([-2 + 0.8 * x, -2.5 + 0 * x, -1.7 + leaving * x])
    times = times if step is None else np.ceil(times / step) * step
    status = np.array(["a", "b", "censored"])[times.argmin(axis=0)]
    table = pd.DataFrame({"id": range(n), "x": x, "time": times.min(axis=0), "status": status})
    return table.assign(
        true=np.where(times[0] <= times[1], times[0], 99), ward=rng.choice(["p", "q"], n)
    )


def pbc():
    cohort = jm.Cohort(*jm.datasets.load_pbc(), censored=["censored", "transplant"])
    model = jm.JointModel(
        {"bili": jm.Marker("log(bili) ~ time", random="time")},
        {"death": jm.Event("age_c + value(bili)", jm.Exponential())},
    )
    values = {
        ("bili", "Intercept"): 0.5, ("bili", "time"): 0.18, ("bili", "sigma"): 0.35,
        ("random", "covariance"): [[1.0, 0.07], [0.07, 0.03]],
        ("death", "age_c"): 0.06, ("death", "value(bili)"): 1.3, ("death", "log_rate"): -4.5,
    }  # fmt: skip
    return model.at(values, cohort), cohort


@pytest.mark.parametrize(
    ("landmark", "time", "peer"),
    [
        (2, 7, [0.86506, 0.12247, 0.21041, 0.90057, 0.08236]),
        (5, 8, [0.80782, 0.10768, 0.14306, 0.85826, 0.0637]),
        (5, 10, [0.77268, 0.19643, 0.22025, 1.11257, 0.09678]),
    ],
)
def test_pbc_agrees_with_scikit_survival(landmark, time, peer):
    """Version 0.28.0 was given these risks: cumulative_dynamic_auc, brier_score of the risks and of
    the Kaplan-Meier curve, integrated_brier_score on 300 times, and kaplan_meier_estimator."""
    found = jm.validate(*pbc(), landmark, time, samples=256).set_index("measure")["estimate"]
    exact = ["auc", "brier", "null_brier", "observed_expected"]
    assert_allclose(found[exact], peer[:4], atol=1e-4)
    # The two grids of times differ, and the score jumps at every death.
    assert found["integrated_brier"] == pytest.approx(peer[4], abs=5e-4)


def test_the_share_of_cases_is_aalen_and_johansen_s_under_ties_and_delayed_entry():
    table = subjects(600, 0, step=0.5)
    table = table.assign(entry=np.resize([0, 0.7, 1.0, 2.2], 600)).query("entry < time")
    scores = jm.score_risks(chosen("a", "b"), jm.Cohort(table, entry_time="entry"), 1, 4)
    own, free, incidence = table.query("entry <= 1 < time"), 1.0, 0.0
    for time in np.arange(1.5, 4.1, 0.5):
        at_risk, now = (own["time"] >= time).sum(), own["status"][own["time"] == time]
        incidence += free * (now == "a").sum() / at_risk
        free *= 1 - (now != "censored").sum() / at_risk
    scores = scores.query("event == 'a'")
    assert list(scores["id"]) == list(own["id"])
    assert jm.calibration(scores, groups=1)["observed"][0] == pytest.approx(incidence)
    assert_allclose([scores["case"].mean(), scores["censoring_weight"].mean()], [incidence, 1])


def test_the_end_of_a_watch_censors():
    table = subjects(300, 1).replace({"status": {"b": "censored"}})
    longer = table.assign(
        watched_until=table["time"], time=table["time"] + 3 * (table["status"] != "a")
    )
    found, expected = (jm.validate(chosen("a"), jm.Cohort(t), 0, 4) for t in (longer, table))
    pd.testing.assert_frame_equal(found, expected)


@pytest.mark.parametrize(("censoring", "step"), [(None, None), (["risk", "ward"], 0.5)])
def test_standard_errors_match_the_jackknife_that_estimates_the_weights_anew(censoring, step):
    cohort = jm.Cohort(subjects(250, 2, leaving=0.4, step=step))
    scores = jm.score_risks(chosen("a", "b"), cohort, 0, 4, censoring=censoring)
    scores = scores.query("event == 'a'").reset_index(drop=True)
    measures = [
        estimates.auc,
        estimates.brier,
        estimates.observed_over_expected,
        estimates.calibration_slope,
    ]

    def of(rows):
        cases = judging.cases_of(rows)
        return [measure(rows["risk"].to_numpy(), cases) for measure in measures]

    left_out = np.array([[x.value for x in of(scores.drop(index=k))] for k in range(250)])
    errors = np.array([x.errors for x in of(scores)])
    assert_allclose(np.linalg.norm(errors, axis=1), left_out.std(axis=0) * 249**0.5, rtol=0.07)
    assert (np.diag(np.corrcoef(errors, -left_out.T), 4) > 0.995).all()


@pytest.mark.parametrize("censoring", ["x", "risk"])
def test_censoring_that_follows_a_covariate_is_allowed_for_on_request(censoring):
    table = subjects(12000, 3, leaving=0.6)
    fit, cohort = chosen("a", "b", effect=0.3), jm.Cohort(table)
    plain, allowed = (
        jm.accuracy(jm.score_risks(fit, cohort, 0, 3, censoring=x))["cases"][0]
        for x in (None, censoring)
    )
    true = (table["true"] <= 3).sum()
    assert plain < 0.95 * true
    assert allowed == pytest.approx(true, rel=0.025)


def test_each_subgroup_gets_its_own_weights():
    table, fit = subjects(400, 4, leaving=1.0), chosen("a", "b")
    table["high"] = np.where(table["x"] > 0, "yes", "no")
    alone = jm.validate(fit, jm.Cohort(table.query("x > 0")), 0, 2)
    together = jm.validate(fit, jm.Cohort(table), 0, 2, by="high").query("high == 'yes'")
    assert_allclose(together[["estimate", "se"]], alone[["estimate", "se"]])
    scores = jm.score_risks(fit, jm.Cohort(table), 0, 2).merge(table[["id", "high"]])
    found = jm.accuracy(scores, by="high").query("high == 'yes' and measure != 'epce'")
    assert_allclose(found["se"], alone.query("measure in ('auc', 'brier')")["se"])


def test_an_undefined_measure_says_why():
    def notes(table, time, fit=None, **options):
        found = jm.validate(fit or chosen("a", "b"), jm.Cohort(table), 0, time, **options)
        assert (found["estimate"].isna() == found["note"].ne("")).all()
        return found.query("event == 'a'").set_index("measure")["note"]

    table = subjects(200, 5)
    closed = table.assign(status=table["status"].where(table["time"] < 3, "censored"))
    closed["time"] = closed["time"].clip(upper=3)
    assert notes(closed, 3.01).str.contains("Nobody is followed").all()
    assert notes(closed, 3).eq("").all()
    assert notes(table.query("status != 'a'"), 3)["auc"] == "There are no cases."
    assert notes(table, 3, chosen("a", "b", effect=0))["calibration_slope"].endswith("are equal.")
    apart = table.assign(x=table["x"] + 9 * ((table["status"] == "a") & (table["time"] <= 3)))
    assert "separate" in notes(apart, 3, chosen("a", "b", effect=0.1))["calibration_slope"]
    early = pd.concat([table.query("ward == 'p'"), closed.query("ward == 'q'")])
    assert "Nobody of 'q' is followed" in notes(early, 4, censoring="ward")["auc"]
    assert "almost no chance" in notes(subjects(200, 5, leaving=2), 3, censoring="x")["auc"]
    assert notes(early, 3, censoring="ward").eq("").all()
    scores = jm.score_risks(chosen("a", "b"), jm.Cohort(closed), 0, 4)
    for measure in (jm.roc, jm.calibration, jm.decision_curve):
        assert measure(scores)["note"].str.contains("Nobody is followed").all()
    with pytest.raises(jm.DataError, match=r"nothing to draw\. Nobody is followed"):
        jm.plots.calibration(scores, smooth=True)


def test_a_table_keeps_its_records_in_a_pickle_and_says_if_it_lost_them(tmp_path):
    scores = jm.score_risks(chosen("a", "b"), jm.Cohort(subjects(200, 6)), 0, 3)
    scores.to_pickle(tmp_path / "scores")
    expected = jm.accuracy(scores)
    pd.testing.assert_frame_equal(jm.accuracy(pd.read_pickle(tmp_path / "scores")), expected)
    scores.to_csv(tmp_path / "scores")
    with pytest.warns(jm.DataWarning, match="to_pickle"):
        assert_allclose(
            jm.accuracy(pd.read_csv(tmp_path / "scores"))["estimate"], expected["estimate"]
        )


def test_tables_of_two_cohorts_can_be_pooled():
    table, fit = subjects(300, 7), chosen("a", "b")
    halves = [jm.score_risks(fit, jm.Cohort(half), 0, 3) for half in (table[:100], table[100:])]
    expected = jm.accuracy(fit, jm.Cohort(table), 0, 3)
    pd.testing.assert_frame_equal(jm.accuracy(pd.concat(halves)), expected)


def test_bad_requests_are_refused():
    fit, table = chosen("a", "b"), subjects(30, 8)
    visits = pd.DataFrame({"id": [0, 0], "time": [0, 1e-3], "dose": [1, 2]})
    cohort = jm.Cohort(table.assign(gappy=table["x"].where(table["id"] > 0)), visits)
    for options, message in [
        ({"censoring": "wrd"}, "Did you mean 'ward'"),
        ({"censoring": 3}, "must name covariates"),
        ({"censoring": "gappy"}, "missing for id 0"),
        ({"censoring": "dose"}, "changes between visits"),
        ({"weights": fit}, "no fit says who is a case"),
        ({"weights": "ipcw"}, '"reference"'),
        ({"by": "wrd"}, "Did you mean 'ward'"),
        ({"prob": 95}, "between 0 and 1"),
        ({"landmark": None}, "one or more times"),
        ({"cohort": table}, "Expected a Cohort"),
    ]:
        with pytest.raises((jm.ModelError, jm.DataError), match=message):
            jm.validate(fit, **{"cohort": cohort, "landmark": 0, "times": 2} | options)
