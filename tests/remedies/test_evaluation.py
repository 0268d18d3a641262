"""Advice on scores, tables and plots of a fit, followed to the letter."""

import numpy as np
import pandas as pd
import pytest
from remedies.following import FLAT, M, S, cohort, edit, option, printed, refused, run, same, scores
from scipy import stats

import mcicjm as jm
from mcicjm.fits import design_of, make_fit, parameter_draws

# Nobody is censored before time 5, so who is a case by then is plain.
DEAD = S.status == "death"
SUBJECTS = S.assign(time=S.time.where(DEAD, S.time + 5), centre=np.repeat([*"abc"], 12))
VISITS = M.assign(log_y=np.log(M.y))
COHORT = cohort(SUBJECTS, VISITS, None, censored="onset")
RATES = 0.1 * np.exp(S.x / 2)
EVENTS = np.log(RATES) * DEAD - RATES * SUBJECTS.time
RISK, CASE = -np.expm1(-4 * RATES), DEAD & (S.time <= 5)
BRIER = np.mean((RISK - CASE) ** 2)
ASKED = {"landmark": 1, "times": 5}


def fit(response="y", formula="x", draws=1, rate=0.1, new=COHORT, **parts):
    """Readings are standard normal around 1, and the hazard is ``RATES``."""
    markers = {"y": jm.Marker(f"{response} ~ 1", "0")}
    model = jm.JointModel(markers, **{"events": {"death": jm.Event(formula, FLAT)}} | parts)
    values = {("y", "Intercept"): 1, ("y", "sigma"): 1}
    values |= {(name, "log_rate"): np.log(rate) for name in model.events}
    idata = model.at(values | {("death", "x"): 0.5} if model.events else values, new)
    return make_fit(design_of(idata), np.tile(parameter_draws(idata), (1, draws, 1)))


def readings(density):
    return density.reshape(-1, 4).sum(axis=1)


def brier(table):
    return table.loc[table["measure"] == "brier", "estimate"].to_numpy()


def test_scores_of_a_fit_with_one_draw_or_no_events():
    refused("JointModel.at, use held_out_score", jm.loo, fit(), COHORT)
    same(scores(fit(), COHORT), EVENTS + readings(stats.norm.logpdf(M.y, 1)))
    message = refused('Use part="all"', scores, fit(events={}), COHORT, part="events")
    found = scores(fit(events={}), COHORT, **option(message, "part="))
    same(found, readings(stats.norm.logpdf(M.y, 1)))


def test_fits_of_a_marker_and_of_its_logarithm():
    fits = {"raw": fit(draws=100), "log": fit("log_y", draws=100)}
    refused("give the cohort that they were fitted to", jm.compare, fits)
    message = refused("write each in the formula, as in log(bili)", jm.compare, fits, COHORT)
    same(jm.compare(fits, COHORT, **option(message, "part="))["elpd"], EVENTS.sum())
    table = jm.compare(fits | {"log": fit("log(y)", draws=100)}, COHORT)
    densities = [stats.norm.logpdf(M.y, 1), stats.lognorm.logpdf(M.y, 1, scale=np.e)]
    same(table.loc[["raw", "log"], "elpd"], EVENTS.sum() + np.sum(densities, axis=1))


@pytest.mark.parametrize(
    ("words", "bad", "good"),
    [
        ("Choose an earlier one", {"landmark": 20, "times": 25}, ASKED),
        ("and horizons= from the landmark", {"times": 1}, {"times": None, "horizons": 4}),
        ("applies only to a model with endpoints=", {"visits": [2]}, {"visits": None}),
        ('as in censoring=["age", "risk"]', {"censoring": True}, {"censoring": ["w", "risk"]}),
        ("a label of their own", {"censoring": "gaps"}, {"censoring": "labelled"}),
        ('use weights="reference"', {"censoring": "dose"},
         {"censoring": None, "weights": "reference"}),
        ("drop one", {"censoring": "w", "weights": fit()}, {"weights": None}),
        ("drop one", {"censoring": "w", "weights": fit()}, {"censoring": None}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)  # fmt: skip
def test_options_of_score_risks(words, bad, good):
    gaps = edit(S, 0, sex=None).sex
    new = COHORT.with_column("subjects", "gaps", gaps)
    new = new.with_column("subjects", "labelled", gaps.fillna("not stated"))
    refused(words, jm.score_risks, fit(), new, **ASKED | bad)
    same(brier(jm.accuracy(jm.score_risks(fit(), new, **ASKED | bad | good))), BRIER)


def test_what_accuracy_and_validate_take():
    table = jm.score_risks(fit(), COHORT, **ASKED)
    refused("give a cohort and a landmark, and times=", jm.accuracy, fit())
    same(brier(jm.accuracy(fit(), COHORT, **ASKED)), BRIER)
    refused("give it alone", jm.accuracy, table, COHORT)
    refused("must keep its column 'time'", jm.accuracy, table.drop(columns="time"))
    same(brier(jm.accuracy(table)), BRIER)
    refused("Leave out weights=", jm.validate, fit(), COHORT, **ASKED, weights=fit())
    same(brier(jm.validate(fit(), COHORT, **ASKED)), BRIER)


def test_two_models_are_judged_on_the_same_cases():
    early = cohort(S, VISITS, None, censored="onset")
    one, other = fit(), fit(rate=0.3)

    def tables(*weights):
        return [
            jm.score_risks(f, early, **ASKED, weights=w)
            for f, w in zip((one, other), weights, strict=True)
        ]

    def difference(first, second):
        return brier(jm.accuracy(first, against=second))

    refused("Leave weights= out of both…give both the same", difference, *tables(one, other))
    for pair in (tables(None, None), tables(one, one)):
        same(difference(*pair), brier(jm.accuracy(pair[0])) - brier(jm.accuracy(pair[1])))


def test_an_endpoint_is_scored_at_planned_visits():
    rule = jm.Threshold("y", 50, dating="confirmation", consecutive=1)
    new = cohort(SUBJECTS.assign(status="censored"), VISITS, None)
    idata = fit("log(y)", new=new, events={}, endpoints={"rise": rule})
    refused("the planned times of readings as visits=", jm.score_risks, idata, new, **ASKED)
    found = jm.score_risks(idata, new, **ASKED, visits=[2, 4])
    same(found["risk"], 1 - stats.norm.cdf(np.log(50), 1) ** 2)


def test_folds_that_are_the_levels_of_a_term(monkeypatch):
    def at_known_values(model, new, **_):
        values = dict.fromkeys(model.prior_table(new).index, 0)
        return model.at(values | {("death", "x"): 0.5, ("death", "log_rate"): np.log(0.1)}, new)

    def validated(formula, folds):
        model = jm.JointModel(events={"death": jm.Event(formula, FLAT)})
        return jm.cross_validate(
            model, COHORT, folds=folds, workers=1, progress=False, random_seed=1
        )

    monkeypatch.setattr(jm.JointModel, "fit", at_known_values)
    refused("drop the term…or give folds a number", validated, "x + centre", "centre")
    for result in (validated("x", "centre"), validated("x + centre", 3)):
        refused("give only landmark= and times=", jm.validate, result, COHORT, **ASKED)
        same(brier(jm.validate(result, **ASKED)), BRIER)


def test_recalibration_keeps_what_the_cohort_cannot_tell():
    idata = fit(events={"death": jm.Event("x", FLAT), "stroke": jm.Event("1", FLAT)}, draws=50)
    few = cohort(SUBJECTS, VISITS[:8], None, censored="onset")
    message = refused("keep the original's level with", jm.recalibrate, idata, few)
    kept = option(message, "events=")
    refused("Leave it out of markers=", jm.recalibrate, idata, few, **kept, markers="y")
    local = jm.summary(jm.recalibrate(idata, few, **kept, random_seed=1))
    same(local.loc[[("stroke", "log_rate"), ("y", "Intercept")], "mean"], [np.log(0.1), 1])
    # The estimate is observed over expected deaths, with a standard error of 1 / sqrt(deaths).
    right = np.log(0.1 * DEAD.sum() / (RATES * SUBJECTS.time).sum())
    assert abs(local.loc[("death", "log_rate"), "mean"] - right) < 0.5 / np.sqrt(DEAD.sum())

    alive = COHORT.select(S.id[~DEAD])
    words = "events=[]. Unless you also name markers=, use the original fit as it is"
    refused(words, jm.recalibrate, fit(draws=50), alive)
    local = jm.summary(jm.recalibrate(fit(draws=50), alive, events=[], markers="y", random_seed=1))
    same(local.loc["death", "mean"], jm.summary(fit()).loc["death", "mean"])


def test_tables_of_a_fit():
    message = refused("per must be a dict", jm.hazard_ratios, fit(), per=10)
    per = {"x": run(printed(message, '{"age"'))["age"]}
    same(jm.hazard_ratios(fit(), per=per)["hazard_ratio"], np.exp(5))
    refused("Leave it out to use its typical value", jm.baseline_hazard, fit(), {"x": "mean"}, 1)
    same(jm.baseline_hazard(fit(), {}, 1)["hazard"], 0.1 * np.exp(S.x.mean() / 2))

    weibull = jm.JointModel(events={"death": jm.Event("1", jm.Weibull())})
    idata = weibull.at({("death", "log_rate"): 0, ("death", "shape"): 0.5}, COHORT)
    refused("Give times above 0", jm.baseline_hazard, idata, times=[0, 4])
    same(jm.baseline_hazard(idata, times=4)["hazard"], 0.25)


def test_a_trajectory_from_a_fit_without_subjects():
    values = {("y", "Intercept"): 1, ("y", "sigma"): 1, ("random", "covariance"): 1}
    idata = jm.JointModel({"y": jm.Marker("y ~ 1")}).at(values, COHORT)
    refused("or predict_marker, which needs only a cohort", jm.fitted_trajectories, idata, COHORT)
    found = jm.predict_marker(idata, COHORT.select(1), times=1)["value"].item()
    # The posterior SD is 0.45, and 2,048 samples or more estimate its mean.
    assert found == pytest.approx((1 + M.y[:4].sum()) / 5, abs=0.03)


def test_a_trajectory_that_is_known_only_at_visits():
    values = {("y", "Intercept"): 1, ("y", "dose"): 2, ("y", "sigma"): 1}
    idata = jm.JointModel({"y": jm.Marker("y ~ dose", "0")}).at(values, COHORT)
    message = refused('Use times="visits"', jm.fitted_trajectories, idata, COHORT, times=[1])
    same(
        jm.fitted_trajectories(idata, COHORT, **option(message, "times="))["value"], 1 + 2 * M.dose
    )


def test_two_tables_of_scores_are_told_apart():
    events = {"death": jm.Event("x", FLAT), "stroke": jm.Event("1", FLAT)}
    fits = {"alone": fit(), "competing": fit(events=events)}
    tables = [jm.score_risks(one, COHORT, **ASKED).assign(fit=name) for name, one in fits.items()]
    both = pd.concat(tables).query("event == 'death'")
    refused("name in by= a column that tells the tables apart", jm.accuracy, both)
    competing = -np.expm1(-4 * (RATES + 0.1)) * RATES / (RATES + 0.1)
    same(brier(jm.accuracy(both, by="fit")), [BRIER, np.mean((competing - CASE) ** 2)])


def test_events_are_scored_without_an_endpoint_that_went_unwatched():
    rule = jm.Threshold("y", 50, dating="confirmation", consecutive=1)
    watched = SUBJECTS.assign(watched_until=S.time * 0.8, watched_until_death=SUBJECTS.time)
    new, idata = cohort(watched, VISITS, None, censored="onset"), fit(endpoints={"rise": rule})
    refused(
        "Leave out visits= to score the events", jm.score_risks, idata, new, **ASKED, visits=[5]
    )
    same(brier(jm.accuracy(idata, new, **ASKED)), BRIER)


def test_a_cohort_with_no_status_gets_one():
    new = cohort(SUBJECTS.drop(columns="status"), VISITS, None)
    for call in (jm.event_residuals, jm.recalibrate, jm.predictive_check):
        refused("status. Give it in subjects", call, fit(), new)
    refused("Give each subject's status in subjects", jm.observed_incidence, new)
    same(jm.observed_incidence(COHORT, times=[5])["risk"], CASE.mean())
    same(jm.event_residuals(fit(), COHORT)["residual"], DEAD - RATES * SUBJECTS.time)
