"""The tests of a hazard's form agree with a Poisson regression, and find what is wrong."""

import numpy as np
import pytest
from evaluation import local_studies as study
from matplotlib.figure import Figure
from scipy import optimize

import mcicjm as jm

PROPORTIONAL, LINEAR = "proportional hazards", "linear link"


def fading(time, x, marker, arm):
    return x * (0.9 - 0.35 * time)


def bent(time, x, marker, arm):
    return -0.45 * (marker - 1.5) ** 2 + 0.4


def test_the_statistic_and_the_curve_are_those_of_a_regression_on_split_follow_up():
    cohort = study.cohort(700, 1, extra=fading, late=True)
    model = jm.JointModel(events={"ill": jm.Event("x + arm", jm.Exponential())})
    values = {("ill", term): 0 for term in ("x", "arm[T.b]", "arm[T.c]", "log_rate")}
    found = jm.check_hazards(model.at(values, cohort), cohort)
    assert found.tests["df"].to_dict() == {
        ("ill", PROPORTIONAL, "x"): 2,
        ("ill", PROPORTIONAL, "arm"): 4,
    }
    curve, people = found.curves.query("term == 'x'"), cohort.subjects
    begin, end = (curve[name].to_numpy()[:, None] for name in ("x", "until"))
    at_risk = np.clip(cohort.exit_time, begin, end) - np.clip(cohort.entry_time, begin, end)
    events = (cohort.status == "ill") & (cohort.exit_time > begin) & (cohort.exit_time <= end)

    def deviance(p):
        eta = p[:3, None] + p[3] * (people["arm"] == "b").values + p[5:, None] * people["x"].values
        eta += p[4] * (people["arm"] == "c").values
        return -2 * (events * eta - at_risk * np.exp(eta)).sum()

    null, free = (optimize.minimize(deviance, np.zeros(size)) for size in (6, 8))
    statistic = found.tests["statistic"].to_dict()["ill", PROPORTIONAL, "x"]
    assert statistic == pytest.approx(null.fun - free.fun, rel=0.02)
    assert curve["estimate"].to_numpy() == pytest.approx(free.x[5:], abs=0.01)
    assert curve["assumed"].to_numpy() == pytest.approx(null.x[5], abs=0.01)


@pytest.mark.parametrize("hidden", [False, True])
@pytest.mark.parametrize(
    ("extra", "wrong"), [(fading, (PROPORTIONAL, "x")), (bent, (LINEAR, "value(y)"))]
)
def test_the_wrong_term_is_found(hidden, extra, wrong):
    cohort = study.cohort(500, 2, hidden, extra)
    found = jm.check_hazards(study.truth(cohort, hidden), cohort)
    p_values = found.tests["p_value"]
    assert p_values.idxmin() == ("ill", *wrong)
    assert p_values.min() < 0.001
    ax = jm.plots.check_hazards(found, wrong[0], term=wrong[1], ax=Figure().subplots())
    rows = found.curves.query(f"check == {wrong[0]!r} and term == {wrong[1]!r}")
    assert set(ax.lines[0].get_ydata()) == set(rows["estimate"])


def test_a_level_or_an_effect_that_differs_from_the_fits_is_no_fault_of_form():
    cohort = study.cohort(300, 3)
    other = study.model().at(
        study.values(log_rate=-1.5, x=0.0) | {("ill", "value(y)"): 0.2}, cohort
    )
    found = [jm.check_hazards(fit, cohort).tests for fit in (study.truth(cohort), other)]
    assert found[1]["statistic"].to_numpy() == pytest.approx(found[0]["statistic"], abs=0.6)


def test_too_few_events_give_a_reason_and_no_p_value():
    cohort = study.cohort(25, 4)
    found = jm.check_hazards(study.truth(cohort), cohort)
    assert found.tests["p_value"].isna().all()
    assert found.tests["note"].str.contains("needs 20 events").all()
    with pytest.raises(jm.DataError, match="nothing to plot"):
        jm.plots.check_hazards(found)


def test_markers_that_differ_from_the_fits_are_no_fault_of_form():
    cohort, narrow = study.cohort(500, 0), np.diag([0.4, 0.05]) ** 2
    changed = {("y", "Intercept"): 0.0, ("y", "sigma"): 0.2, ("random", "covariance"): narrow}
    other = study.model().at(study.values() | changed, cohort)
    found = [jm.check_hazards(fit, cohort).tests for fit in (study.truth(cohort), other)]
    assert np.sqrt(found[1]["statistic"].to_numpy()) == pytest.approx(
        np.sqrt(found[0]["statistic"]), abs=0.15
    )


def test_the_seed_hardly_matters():
    """An error of 0.3 in the root of the statistic would raise the test's size to 6%."""
    cohort = study.cohort(200, 5, extra=bent)
    found = [jm.check_hazards(study.truth(cohort), cohort, random_seed=k).tests for k in range(4)]
    assert np.sqrt([own["statistic"] for own in found]).std(axis=0).max() < 0.08
