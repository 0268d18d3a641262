"""``validate``, the curves and stacking, against their definitions and known truths."""

import numpy as np
import pandas as pd
import pytest
from external_cohorts import LANDMARK, SCENARIOS, TIME, true_measures
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy import special

import mcicjm as jm
from mcicjm.evaluation.scores import estimates
from mcicjm.evaluation.scores.cases import Cases
from mcicjm.evaluation.scores.stacking import best_shares


def test_without_censoring_the_measures_are_the_textbook_s():
    scenario = SCENARIOS["exact, competing event"]
    (cohort, first), fit = scenario.simulate(800, 0, censoring=(8, 9)), scenario.fit()
    table = jm.validate(fit, cohort, [1, LANDMARK], horizons=[2, TIME - LANDMARK], samples=16)
    assert list(table.columns[:5]) == ["event", "landmark", "time", "horizon", "measure"]
    assert len(table) == 2 * 2 * 2 * 6
    found = table.query("time == @TIME").set_index(["event", "measure"])["estimate"]
    errors = (found - true_measures(fit, cohort, first)).abs().unstack()
    assert (errors.pop("integrated_brier") < 2e-3).all()
    assert (errors < 1e-4).all(axis=None)


def known(n=20000, truth=lambda odds: odds):
    rng = np.random.default_rng(0)
    odds = rng.normal(-1, 1, n)
    case = rng.random(n) < special.expit(truth(odds))
    return pd.DataFrame({"id": range(n), "risk": special.expit(odds), "case": case * 1.0})


def test_the_smooth_curve_follows_a_bent_truth_and_counts_the_risks():
    def truth(odds):
        return 0.5 + odds - 0.15 * odds**2

    table = known(truth=truth)
    curve = jm.calibration(table, smooth=True)
    assert list(curve["n"]) == list(np.histogram(table["risk"], 40)[0])
    curve = curve.query("n > 50")
    true = special.expit(truth(special.logit(curve["predicted"])))
    assert (abs(curve["observed"] - true) < 3 * curve["se"]).all()
    assert curve["se"].max() < 0.02
    (flat,) = jm.calibration(table.assign(risk=0.3), smooth=True).itertuples()
    assert (flat.predicted, flat.observed) == pytest.approx((0.3, table["case"].mean()))


def test_net_benefit_follows_its_definition():
    table = known(500)
    for row in jm.decision_curve(table, thresholds=[0.1, 0.4]).itertuples():
        gain = table["case"] - (1 - table["case"]) * row.threshold / (1 - row.threshold)
        own = gain * (table["risk"] >= row.threshold)
        assert_allclose(
            [row.net_benefit, row.se, row.treat_all], [own.mean(), own.sem(), gain.mean()]
        )
    for wrong in (10, [0.0], [], "0.1", [[0.1]]):
        with pytest.raises(jm.ModelError, match="above 0 and below 1"):
            jm.decision_curve(table, thresholds=wrong)


def test_the_plots_show_the_tables():
    table, figure = known(500), Figure()
    left, right = figure.subplots(1, 2)
    jm.plots.calibration(table, smooth=True, ax=left)
    jm.plots.decision_curve(table, ax=right)
    FigureCanvasAgg(figure).draw()
    curve, bars = jm.calibration(table, smooth=True), [bar.get_height() for bar in left.patches]
    assert_allclose(left.lines[1].get_ydata(), curve["observed"])
    assert_allclose(bars / np.sum(bars), curve["n"] / 500)
    for line, name in zip(right.lines, ["net_benefit", "treat_all"], strict=False):
        assert_allclose(line.get_ydata(), jm.decision_curve(table)[name])


def test_the_best_shares_beat_every_point_of_a_grid():
    rng = np.random.default_rng(1)
    risks, weight = rng.random((3, 300)), rng.exponential(size=300)
    case = rng.random(300) < np.array([0.7, 0.5, -0.2]) @ risks
    grid = np.array([(a, b, 200 - a - b) for a in range(201) for b in range(201 - a)]) / 200
    best = grid[((grid @ risks - case) ** 2 @ weight).argmin()]
    assert_allclose(best_shares(risks, case, weight), best, atol=0.005)


def mixed_cohort(n, seed):
    """Each subject's hazard follows x with the chance 0.7, and otherwise z."""
    rng = np.random.default_rng(seed)
    x, z = rng.normal(size=(2, n))
    time = rng.exponential(size=n) / np.exp(-2 + 1.5 * np.where(rng.random(n) < 0.7, x, z))
    lost = rng.uniform(0, 8, n)
    subjects = {"id": range(n), "x": x, "z": z, "time": np.minimum(time, lost)}
    return jm.Cohort(
        pd.DataFrame(subjects).assign(status=np.where(time < lost, "death", "censored"))
    )


@pytest.fixture(scope="module")
def candidates():
    cohort, fits = mixed_cohort(3000, 0), {}
    for name, (term, effect) in {"x": ("x", 1.5), "z": ("z", 1.5), "wrong": ("x", -1)}.items():
        model = jm.JointModel(events={"death": jm.Event(term, jm.Exponential())})
        fits[name] = model.at({("death", "log_rate"): -2, ("death", term): effect}, cohort)
    folds = pd.Series(np.arange(3000) % 3, cohort.ids)
    return fits, {name: jm.CrossValidation(cohort, folds, [fit] * 3) for name, fit in fits.items()}


def test_stacking_finds_the_true_mixture_and_applies_it(candidates):
    fits, validations = candidates
    stack = jm.CrossValidation.stack(validations, 0, [2, 4])
    assert_allclose(stack.weights, [[0.7, 0.3, 0]] * 2, atol=0.06)
    alone = {name: one.score_risks(0, [2, 4]) for name, one in validations.items()}
    assert (
        jm.accuracy(stack.scores, against=alone["x"]).query("measure == 'brier'")["upper"] < 0
    ).all()

    rows = alone["x"].query("time == 4")
    risks, rest = np.array([t["risk"][rows.index] for t in alone.values()]), rows["fold"] != 0
    shares = best_shares(risks[:, rest], *rows[["case", "censoring_weight"]][rest].to_numpy().T)
    assert_allclose(stack.scores["risk"][rows.index[~rest]], shares @ risks[:, ~rest])

    new = mixed_cohort(50, 1)
    each = np.array([jm.predict_risk(fit, new, 0, 4)["risk"] for fit in fits.values()])
    for table in (stack.predict_risk(fits, new), stack.score_risks(fits, new)):
        assert_allclose(table.query("time == 4")["risk"], stack.weights.loc[0, 4] @ each)
    with pytest.raises(jm.ModelError, match="a fit of each"):
        stack.predict_risk({"x": fits["x"]}, new)


def test_stacking_needs_the_same_folds(candidates):
    one = candidates[1]["x"]
    other = jm.CrossValidation(one.cohort, (one.folds + 1) % 3, one.fits)
    for given, message in [({"a": one}, "two or more"), ({"a": one, "b": other}, "same cohort")]:
        with pytest.raises(jm.ModelError, match=message):
            jm.CrossValidation.stack(given, 0, 4)


def test_a_cross_validation_is_validated_as_one_cohort(candidates):
    fits, validations = candidates
    pooled = jm.validate(validations["x"], landmark=1, times=4)
    pd.testing.assert_frame_equal(pooled, jm.validate(fits["x"], validations["x"].cohort, 1, 4))


@pytest.mark.parametrize("low", [30, 100, 170])
def test_a_group_with_no_cases_leaves_the_slope_undefined(low):
    risk, case = np.repeat([0.01, 0.05], [low, 200 - low]), np.arange(200) >= 195
    slope = estimates.calibration_slope(risk, Cases(case * 1.0, np.ones(200)))
    assert np.isnan(slope.value)
    assert "separate" in slope.note


def test_intervals_cover_with_five_cases():
    rng, cases = np.random.default_rng(0), Cases((np.arange(205) < 5) * 1.0, np.ones(205))
    covered = []
    for _ in range(400):
        risk = special.expit(rng.normal(cases.case, 1) - 3)
        for measure, true in {estimates.auc: 0.7602, estimates.calibration_slope: 1}.items():
            _, lower, upper = measure(risk, cases).interval(pd.Series(range(205)), 1.96)
            covered.append(lower < true < upper)
    assert np.reshape(covered, (-1, 2)).mean(axis=0) == pytest.approx(0.96, abs=0.03)
