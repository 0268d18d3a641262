"""Measures of accuracy against their definitions, closed forms and simulated hidden truth."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from prediction.cases import EXAMS, NEGATIVES, READINGS, Solution, constant, record, rich
from scipy import stats

import mcicjm as jm
from mcicjm.evaluation.scores.validation import assign_folds
from mcicjm.plots import accuracy as plots


def estimates(scores, **options):
    return jm.accuracy(scores, **options).set_index("measure")


def random_table(n, rng, soft=False):
    risk = rng.beta(2, 4, n).round(2)
    case = rng.beta(3 * risk + 0.01, 3 - 3 * risk) if soft else rng.random(n) < risk
    return pd.DataFrame({"id": range(n), "risk": risk, "case": case * 1.0})


def test_the_measures_follow_their_definitions():
    table = random_table(80, np.random.default_rng(0), soft=True)
    p, c = table["risk"].to_numpy(), table["case"].to_numpy()
    pairs = np.outer(c, 1 - c) * (1 - np.eye(80))
    auc = (pairs * (np.sign(p[:, None] - p) + 1) / 2).sum() / pairs.sum()
    brier = np.mean(c * (1 - p) ** 2 + (1 - c) * p**2)
    np.testing.assert_allclose(estimates(table)["estimate"], [auc, brier])
    curve = jm.roc(table)
    called = p >= curve["threshold"].to_numpy()[:, None]
    np.testing.assert_allclose(curve["sensitivity"], called @ c / c.sum())
    np.testing.assert_allclose(curve["specificity"], ~called @ (1 - c) / (1 - c).sum(), atol=1e-12)
    groups = jm.calibration(table, groups=4)
    assert groups["n"].between(17, 23).all()
    assert groups["predicted"].is_monotonic_increasing
    np.testing.assert_allclose(groups["n"] @ groups[["predicted", "observed"]], [p.sum(), c.sum()])


def test_with_known_cases_the_auc_has_delong_s_standard_error():
    table = random_table(600, np.random.default_rng(1))
    cases, controls = (table["risk"][table["case"] == k].to_numpy() for k in (1, 0))
    wins = (np.sign(cases[:, None] - controls) + 1) / 2
    delong = np.sqrt(sum(wins.mean(axis=k).var(ddof=1) / wins.shape[1 - k] for k in (0, 1)))
    found = estimates(table).loc["auc"]
    assert found["estimate"] == pytest.approx(stats.mannwhitneyu(cases, controls)[0] / wins.size)
    assert found["se"] == pytest.approx(delong, rel=0.01)
    twice = estimates(pd.concat([table, table])).loc["auc"]
    assert twice["se"] == pytest.approx(found["se"]), "a subject's rows count once"
    wilson = stats.binomtest(len(cases), 600).proportion_ci(method="wilson")
    np.testing.assert_allclose(
        jm.calibration(table, groups=1).loc[0, ["lower", "upper"]], wilson, atol=1e-4
    )


def test_standard_errors_match_the_jackknife_for_uncertain_cases_and_for_differences():
    rng = np.random.default_rng(2)
    table = random_table(120, rng, soft=True)
    other = table.assign(risk=(table["risk"] + rng.normal(0, 0.1, 120)).clip(0, 1))[::-1]
    left_out = np.array(
        [[estimates(t.drop(index=k))["estimate"] for t in (table, other)] for k in range(120)]
    )
    np.testing.assert_allclose(
        estimates(table)["se"], left_out[:, 0].std(axis=0) * 119**0.5, rtol=0.03
    )
    paired, differences = estimates(table, against=other), left_out[:, 0] - left_out[:, 1]
    np.testing.assert_allclose(paired["se"], differences.std(axis=0) * 119**0.5, rtol=0.03)
    np.testing.assert_allclose(paired["estimate"], differences.mean(axis=0), atol=1e-4)


def test_degenerate_tables():
    table = pd.DataFrame({"id": range(9), "risk": 0.2, "case": 0.0})
    assert np.isnan(estimates(table).loc["auc", "estimate"])
    (group,) = jm.calibration(table).itertuples()
    assert (group.n, group.lower) == (9, 0)
    assert group.upper == pytest.approx(stats.binomtest(0, 9).proportion_ci(method="wilson").high)


def one(scores, event):
    return scores.set_index("event").loc[event]


def test_the_chances_of_being_a_case_under_constant_hazards():
    idata, missed = constant(), 0.25
    # Onset in (0, 1], (1, 2] and (2, 3], each times the chance of the two negative results.
    onset = -np.diff(np.exp(-0.2 * np.arange(4))) * [missed**2, missed, 1]
    ill = onset.sum() / (onset.sum() + np.exp(-0.6))
    ahead = (1 - ill) * -np.expm1(-0.3 * 3) / 0.3
    for status, expected in [
        ("other", [ill, 1 - ill]),
        ("censored", [ill + 0.2 * ahead, 0.1 * ahead]),
    ]:
        scores = jm.score_risks(
            idata, record(NEGATIVES, end=3, status=status), 2.5, 6, weights=idata
        )
        np.testing.assert_allclose(scores["case"], expected)
        assert one(scores, "onset")["risk"] == pytest.approx(0.521844, abs=1e-6)
        assert scores["log_score"][0] == pytest.approx(-0.05 + np.log(0.1) * (status == "other"))
    overall = jm.score_risks(idata, record(NEGATIVES, end=3), 2.5, 6, kind="overall", weights=idata)
    assert list(overall["event"]) == ["other"]
    np.testing.assert_allclose(
        overall.loc[0, ["risk", "case"]].astype(float), -np.expm1([-0.35, -0.3])
    )

    # Found at 4: onset by 3 is a share of the ways in which it came by 4.
    found = record([*NEGATIVES, (4, True)], end=4, status="onset")
    scores = jm.score_risks(idata, found, 2.5, [3, 4], weights=idata).query("event == 'onset'")
    by_four = onset.sum() + np.exp(-0.6) - np.exp(-0.8)
    np.testing.assert_allclose(scores["case"], [onset.sum() / by_four, 1])
    negatives = by_four + np.exp(-0.8)
    np.testing.assert_allclose(
        scores["log_score"], [-0.05, np.log(0.75 * by_four / negatives) - 0.15]
    )


def test_scores_use_no_reading_after_the_landmark_and_cases_use_them_all():
    exams, later = [*EXAMS, (3, True, "targeted")], [*READINGS, (2.8, 2.5)]
    cohort = record(exams, later, end=4)
    scores = one(jm.score_risks(rich(), cohort, 2.5, 6, weights=rich()), "onset")
    before = Solution(READINGS, EXAMS, 2.5)
    log_score = np.log(Solution(READINGS, exams, 4).likelihood / before.likelihood)
    assert scores["log_score"] == pytest.approx(log_score, abs=2e-3)
    assert scores["risk"] == pytest.approx(before.advance(6).totals[3], abs=1e-3)
    assert scores["case"] == pytest.approx(Solution(later, exams, 4).advance(6).totals[3], abs=1e-3)

    found = jm.score_exams(rich(), cohort)
    for k, (time, positive, _) in enumerate(exams):
        known = [reading for reading in later if reading[0] <= time]
        after, until = (Solution(known, exams[:n], time).likelihood for n in (k + 1, k))
        expected = after / until if positive else 1 - after / until
        assert found["risk"][k] == pytest.approx(expected, abs=1e-3)
    assert list(found["type"]) == ["plain", "targeted", "targeted"]


def test_the_unit_of_the_fit_changes_nothing():
    cohort = record(NEGATIVES, end=3, status="other", unit="years")
    years, rates = constant(unit="years"), {"onset": 0.2 / 365.25, "other": 0.1 / 365.25}
    days = jm.JointModel(events=jm.fits.design_of(years).model.events).at(
        {(event, "log_rate"): np.log(rate) for event, rate in rates.items()},
        record(end=4000, unit="days"),
    )
    for call in (
        lambda fit: jm.score_risks(fit, cohort, 2.5, 6, weights=fit),
        lambda fit: jm.score_exams(fit, cohort),
    ):
        pd.testing.assert_frame_equal(call(days), call(years))


def test_who_is_scored():
    subjects = pd.DataFrame(
        {
            "id": list("abcde"),
            "time": [1, 2, 5, 5, 5],
            "entry": [0, 0, 0, 3, 0],
            "status": "censored",
        }
    )
    exams = pd.DataFrame({"id": ["e"], "time": [1], "positive": [True]})
    cohort, idata = (
        jm.Cohort(subjects, None, exams, entry_time="entry"),
        constant(after_positive="continue"),
    )
    assert set(jm.score_risks(idata, cohort, 2, 4)["id"]) == {"c"}
    assert set(jm.score_risks(idata, cohort, 2, 4, kind="overall")["id"]) == {"c", "e"}
    several = jm.score_risks(idata, cohort, [2, 3.5], [3, 4])
    assert set(zip(several["landmark"], several["time"], strict=True)) == {(2, 3), (2, 4), (3.5, 4)}


@pytest.fixture(scope="module")
def simulated():
    model = jm.JointModel(
        {"y": jm.Marker("y ~ time")},
        {
            "onset": jm.HiddenEvent(
                "value(y)", jm.Exponential(), sensitivity=0.6, specificity=0.95, prevalence=0.05
            ),
            "death": jm.Event("value(y) + onset(onset)", jm.Exponential()),
        },
    )
    values = {
        ("y", "Intercept"): 0.0, ("y", "time"): 0.1, ("y", "sigma"): 0.7,
        ("random", "covariance"): 1,
        ("onset", "value(y)"): 0.9, ("onset", "log_rate"): -2.3, ("death", "value(y)"): -0.6,
        ("death", "onset(onset)"): 1.0, ("death", "log_rate"): -2.8,
    }  # fmt: skip
    idata = model.at(values, record(end=12))
    plan = {"visits": np.arange(8), "exams": [1, 3, 5, 7], "censoring": stats.uniform(1, 7)}
    return idata, *jm.simulate(idata, pd.DataFrame(index=range(6000)), **plan, random_seed=1)


def test_the_measures_match_those_from_the_hidden_truth(simulated):
    idata, cohort, truth = simulated
    scores = jm.score_risks(idata, cohort, 2, 5, weights=idata, samples=64)
    for event, other in [("onset", "death"), ("death", "onset")]:
        own = scores[scores["event"] == event]
        times = truth.loc[own["id"]]
        known = own.assign(
            case=((times[event] <= 5) & (times[event] < times[other])).to_numpy() * 1.0
        )
        found, true = estimates(own), estimates(known)
        # The truth differs by what the records hide, which is the excess of its variance.
        hidden_part = np.sqrt(true["se"] ** 2 - found["se"] ** 2)[:2]
        assert (abs(found["estimate"] - true["estimate"])[:2] < 3 * hidden_part).all()
        groups, true_groups = jm.calibration(own), jm.calibration(known)
        assert (abs(groups["observed"] - true_groups["observed"]) < 3 * true_groups["se"]).all()
        assert (abs(groups["observed"] - groups["predicted"]) < 3 * groups["se"]).all()


def test_the_reference_model_allows_for_false_results_prevalence_and_an_onset_term(simulated):
    idata, cohort, truth = simulated
    cohort = cohort.take(np.arange(3000))
    for event, own in jm.score_risks(idata, cohort, 2, 5, samples=32).groupby("event"):
        times = truth.loc[own["id"], ["onset", "death"]]
        first = (times[event] <= 5) & (times[event] == times.min(axis=1))
        known = own.assign(case=first.to_numpy() * 1.0)
        for measure in (estimates, lambda rows: jm.calibration(rows, groups=2)):
            found, true = (
                measure(rows).rename(columns={"observed": "estimate"}) for rows in (own, known)
            )
            assert (abs(found["estimate"] - true["estimate"]) < 2.5 * found["se"]).all()


def test_exams_are_calibrated_under_the_truth_and_show_a_wrong_sensitivity():
    plan = {"exams": [1, 2, 2.1, 4], "censoring": 5}
    cohort, _ = jm.simulate(constant(), pd.DataFrame(index=range(5000)), **plan, random_seed=2)
    for sensitivity, fits in [(0.75, True), (0.95, False)]:
        table = jm.calibration(jm.score_exams(constant(sensitivity=sensitivity), cohort), by="exam")
        assert (abs(table["observed"] - table["predicted"]) < 3 * table["se"]).all() == fits
    right, wrong = (
        jm.score_risks(constant(sensitivity=s), cohort, 1.5, 5, weights=constant())
        for s in (0.75, 0.95)
    )
    assert (estimates(wrong, against=right).loc["epce", "lower"] > 0).all()


@pytest.mark.parametrize("trusted", [False, True])
def test_a_threshold_endpoint_matches_uncensored_follow_up(trusted):
    rule = jm.Threshold("y", 1.0, dating="confirmation")
    model = jm.JointModel(
        {"y": jm.Marker("y ~ time")},
        {"death": jm.Event("value(y)", jm.Exponential())},
        endpoints={"rise": rule},
    )
    values = {
        ("y", "Intercept"): 0.0, ("y", "time"): 0.2, ("y", "sigma"): 0.5,
        ("random", "covariance"): 0.5, ("death", "value(y)"): 0.5, ("death", "log_rate"): -2.5,
    }  # fmt: skip
    idata, visits = model.at(values, record(end=12)), np.arange(7)
    whole, _ = jm.simulate(idata, pd.DataFrame(index=range(3000)), visits=visits, random_seed=3)
    cut = whole.until(np.random.default_rng(3).uniform(2.1, 7, 3000))
    options = {"visits": visits, "weights": idata if trusted else None, "samples": 64}
    true, found = (
        jm.score_risks(idata, cohort, 2, 5, **options).query("event == 'rise'")
        for cohort in (whole, cut)
    )
    risen = whole.ids[(whole.status == "rise") & (whole.exit_time <= 5)]
    np.testing.assert_array_equal(true["case"], true["id"].isin(risen))
    assert found["case"].between(0.01, 0.99).mean() > 0.2
    true, found = estimates(true)[:2], estimates(found)[:2]
    # Censoring weights add to the variance. A trusted model takes from it.
    hidden_part = np.sqrt((true["se"] ** 2 - found["se"] ** 2) * (1 if trusted else -1))
    assert (abs(found["estimate"] - true["estimate"]) < 3 * hidden_part).all()


def test_each_subject_is_scored_by_the_fit_of_its_fold():
    plan = {"exams": [1, 2, 4], "censoring": 5}
    cohort, _ = jm.simulate(constant(), pd.DataFrame(index=range(90)), **plan, random_seed=4)
    folds = pd.Series(assign_folds(cohort, 3, np.random.default_rng(0)), cohort.ids)
    assert (np.ptp(pd.crosstab(folds.to_numpy(), cohort.status), axis=0) <= 1).all()
    fits = [constant(rate) for rate in (0.1, 0.2, 0.3)]
    validation = jm.CrossValidation(cohort, folds, fits)
    elpd, risks, exams = validation.elpd(), validation.score_risks(1.5, 4), validation.score_exams()
    for fold, fit in enumerate(fits):
        own = cohort.select(folds.index[folds == fold])
        np.testing.assert_allclose(
            elpd.elpd_i.sel(subject=own.ids), jm.held_out_score(fit, own).elpd_i
        )
        for pooled, alone in [
            (risks, jm.score_risks(fit, own, 1.5, 4)),
            (exams, jm.score_exams(fit, own)),
        ]:
            np.testing.assert_allclose(pooled.query("fold == @fold")["risk"], alone["risk"])
    assert len(jm.compare({"folds": elpd, "one": jm.held_out_score(fits[1], cohort)})) == 2


def test_bad_requests_are_refused():
    idata, cohort = constant(), record(NEGATIVES, end=3)
    table = random_table(20, np.random.default_rng(0))
    exact = jm.JointModel(events={"other": jm.Event("1", jm.Exponential())})
    exact = exact.at({("other", "log_rate"): -1}, cohort)
    for call, message in [
        (lambda: jm.accuracy(idata, cohort), "give a cohort and a landmark"),
        (lambda: jm.accuracy(idata, cohort, 2.5, 2), "times after the landmark"),
        (lambda: jm.accuracy(idata, cohort, 4, 6), "No subject is still followed"),
        (lambda: jm.accuracy(idata, record(NEGATIVES), 1, 6), "needs the end of follow-up"),
        (lambda: jm.accuracy(table, landmark=2), "give it alone"),
        (lambda: jm.accuracy(table, by="sex"), "no column"),
        (lambda: jm.accuracy(table, prob=95), "between 0 and 1"),
        (lambda: jm.accuracy(table.assign(risk=np.nan)), "from 0 to 1"),
        (lambda: jm.accuracy(table, against=table[1:]), "same subjects"),
        (lambda: jm.accuracy(table, against=table.assign(case=0.5)), "same weights="),
        (lambda: jm.roc(idata), "as score_risks"),
        (lambda: jm.calibration(table, groups=0), "whole number"),
        (lambda: jm.score_risks(idata, cohort, "time", 6), "one or more times"),
        (lambda: jm.score_risks(idata, cohort, 1, 6, kind="net"), "no kind"),
        (lambda: jm.score_risks(idata, cohort, 1, 6, weights=exact), "same events"),
        (lambda: jm.score_exams(exact, cohort), "HiddenEvent"),
    ]:
        with pytest.raises((jm.ModelError, jm.DataError), match=message):
            call()


def test_the_plots_show_the_tables_and_keep_names_as_text():
    table = random_table(200, np.random.default_rng(5)).assign(
        event="_$a^$", landmark=1.0, time=2.5
    )
    figure = Figure()
    left, right = figure.subplots(1, 2)
    assert plots.roc(table, ax=left) is left
    assert plots.calibration(table, groups=4, ax=right) is right
    FigureCanvasAgg(figure).draw()
    np.testing.assert_allclose(left.lines[-1].get_ydata(), jm.roc(table)["sensitivity"])
    np.testing.assert_allclose(
        right.lines[-1].get_ydata(), jm.calibration(table, groups=4)["observed"]
    )
    auc = estimates(table).loc["auc", "estimate"]
    assert left.get_legend().texts[0].get_text() == rf" _\$a^\$, 1 to 2.5 (AUC {auc:.2f})"
    with pytest.raises(jm.ModelError, match="200 curves"):
        plots.calibration(table, by="id", ax=left)
