"""Moving every time by 60 years, as age does, or by 2010, as the calendar does, changes nothing.

The study has staggered entry, readings before entry, a dose that changes, a hidden event and a
competing one. Its model uses time only through splines and links, so the same parameters describe
the same process on each clock. A Weibull hazard, which is a power of the time itself, would not.
"""

import functools
import json
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hardening import calls, study
from hardening.calls import ax

import mcicjm as jm
from mcicjm import plots
from mcicjm.design import Design
from mcicjm.evaluation.studies.sweeps import round_times
from mcicjm.fits import design_of, make_fit, parameter_draws
from mcicjm.fits.format import EFFECTS, SUBJECTS, id_coordinate
from mcicjm.fits.totals import TOTALS, cohort_totals

FEW = {"draws": 1, "samples": 16}
TIMES = {"time", "times", "landmark", "until", "start", "exam_time", "entry", "entry_time"}
TIMES |= {"onset", "onset_lower", "onset_upper", "dated", "left", "progression", "treatment"}
RULE = jm.Threshold("psa", 4.0, dating="interval")
BASELINE = jm.PSpline(6)


def tables(shift):
    subjects, visits, exams = study.tables()
    entry = pd.Series(np.resize([0, 0.7, 1.5, 0.25], study.N), subjects["id"])
    visits = visits.assign(dose=np.resize([0.0, 0, 1, 2, 1], len(visits)))
    visits = pd.concat([visits, visits[visits["time"] == 0].assign(time=-0.5)])
    subjects["entry"] = entry.to_numpy() + shift
    return [
        t.assign(time=t["time"] + t["id"].map(entry) + shift) for t in (subjects, visits, exams)
    ]


def model(hidden=True):
    hazard = "sex + value(psa) + slope(psa) + step(dose)"
    progression = jm.HiddenEvent(hazard, BASELINE, sensitivity=0.7, prevalence=0.05)
    return jm.JointModel(
        {"psa": jm.Marker("log(psa) ~ ns(time, 2) + center(age)", random="ns(time, 1)")},
        {
            "progression": progression if hidden else jm.Event(hazard, BASELINE),
            "treatment": jm.Event("area(psa) + change(psa, 1)", jm.PiecewiseConstant(2)),
        },
    )


@dataclass(frozen=True)
class Clocked:
    """The study with every time moved by ``shift``. ``seen`` is a fit with no hidden event."""

    shift: float
    cohort: jm.Cohort
    fit: xr.DataTree
    seen: xr.DataTree

    def at(self, *times):
        return np.add(times, self.shift)

    @property
    def some(self):
        """A fit, three subjects of whom one has yet to enter, and a landmark."""
        return self.fit, self.cohort.take([0, 1, 2]), 1.2 + self.shift

    @property
    def unstated(self):
        """Two subjects who entered at the start, but whose cohort does not say so."""
        subjects, visits, _ = (t[t["id"].isin([1, 5])] for t in tables(self.shift))
        return jm.Cohort(subjects.drop(columns="entry"), visits, unit="years")


def chosen_fit(model, cohort):
    """``model.at`` some plausible values, with random effects for the subjects."""
    cohort = cohort if model.hidden else cohort.without_exams()
    design, seen = Design.learn(model, cohort)
    rng, names = np.random.default_rng(1), [effect.name for effect in design.effects]
    values = {p.key: rng.uniform(0.05, 0.3) for p in design.layout.parameters[: design.n_free - 1]}
    values |= {key: rng.normal(-3, 0.3) for key in values if key[1].startswith("log_")}
    one = model.at(values | {("psa", "Intercept"): 1.0}, cohort, knots=cohort)
    effects = rng.normal(0, 0.1, (1, 1, len(cohort), len(names)))
    by_subject = xr.Dataset(
        {EFFECTS: (("chain", "draw", "subject", "effect"), effects)},
        {"chain": [0], "draw": [0], "subject": id_coordinate(cohort.ids), "effect": names},
    )
    fit = make_fit(design_of(one), parameter_draws(one), {SUBJECTS: by_subject})
    fit["posterior"].attrs[TOTALS] = json.dumps(cohort_totals(design, seen))
    return fit


@functools.cache
def clocked(shift):
    cohort = jm.Cohort(*tables(shift), entry_time="entry", unit="years")
    return Clocked(shift, cohort, *(chosen_fit(model(hidden), cohort) for hidden in (True, False)))


def simulated(c, subjects):
    cohort, truth = jm.simulate(
        c.fit,
        subjects,
        visits=pd.DataFrame({"time": c.at(-0.5, 0, 0.25, 0.7, 1.5, 3, 5), "dose": 1.0}),
        exams=c.at(1, 2, 4, 6),
        censoring=c.shift + 6,
        jitter=0.05,
        random_seed=1,
    )
    subjects = cohort.subjects[["time", "status"]].assign(entry=cohort.entry_time)
    return [subjects, cohort.measurements, cohort.exams, truth]


def checked(c):
    table = jm.predictive_check(c.fit, c.cohort, draws=20)
    return table.assign(
        x=table["x"] - c.shift * table["check"].isin(["trend", "spread", "incidence"])
    )


ASKED = {
    "mean_trajectory": lambda c: jm.mean_trajectory(c.fit),
    "mean_trajectory at times": lambda c: jm.mean_trajectory(c.fit, times=c.at(-0.5, 2)),
    "fitted_trajectories": lambda c: jm.fitted_trajectories(c.fit, c.cohort),
    "baseline_hazard": lambda c: jm.baseline_hazard(c.fit),
    "cumulative baseline": lambda c: jm.baseline_hazard(c.fit, cumulative=True),
    "hazard of a profile": lambda c: jm.baseline_hazard(c.fit, {}),
    "cumulative hazard of a profile": lambda c: jm.baseline_hazard(c.fit, {}, cumulative=True),
    "observed_incidence": lambda c: jm.observed_incidence(c.cohort),
    "cumulative_incidence": lambda c: jm.cumulative_incidence(c.fit, **FEW),
    "incidence from a start, over a cohort": lambda c: jm.cumulative_incidence(
        c.fit, times=c.at(3, 5), start=c.shift + 2, over=c.some[1], **FEW
    ),
    "predict_risk": lambda c: jm.predict_risk(*c.some, horizons=[1, 4], steps="hold", **FEW),
    "observed risk under a plan": lambda c: jm.predict_risk(
        *c.some, c.at(3, 5), kind="observed", exams=c.at(1.2, 3), steps="recorded", **FEW
    ),
    "net risk": lambda c: jm.predict_risk(c.fit, c.cohort, horizons=0.01, kind="net", **FEW),
    "undetected_risk": lambda c: jm.undetected_risk(c.fit, c.some[1], **FEW),
    "predict_marker": lambda c: jm.predict_marker(*c.some, c.at(0, 4), **FEW),
    "predict_crossing": lambda c: jm.predict_crossing(
        c.fit, c.cohort.take([0]), c.shift + 1.6, horizons=[0.5, 1], rule=RULE, **FEW
    ),
    "plan_exams": lambda c: jm.plan_exams(*c.some, threshold=0.15, steps="hold", **FEW),
    "exam_frontier": lambda c: jm.exam_frontier(*c.some, min_gap=1, steps="hold", **FEW),
    "risk with no entry": lambda c: jm.predict_risk(c.seen, c.unstated, horizons=0.01, **FEW),
    "score with no entry": lambda c: jm.held_out_score(c.seen, c.unstated, **FEW),
    "held_out_score": lambda c: jm.held_out_score(c.fit, c.cohort, **FEW),
    "score_risks": lambda c: jm.score_risks(c.fit, c.cohort, c.shift + 2, horizons=2, **FEW),
    "score_exams": lambda c: jm.score_exams(c.fit, c.cohort, **FEW),
    "marker_residuals": lambda c: jm.marker_residuals(c.fit, c.cohort),
    "event_residuals": lambda c: jm.event_residuals(c.fit, c.cohort),
    "predictive_check": checked,
    "simulate": lambda c: simulated(c, c.cohort),
    "simulate with no entry": lambda c: simulated(c, c.cohort.subjects[["age", "sex"]]),
    "times of sweeps and studies": lambda c: pd.DataFrame(
        {"time": round_times(c.cohort.exit_time, c.shift, [0.1, 0.5, 0.9])}
    ),
    "plots.trajectories": lambda c: plots.trajectories(c.cohort, "psa", ax=ax()),
    "plots.exams": lambda c: plots.exams(c.cohort, ax=ax()),
    "plots.observed_incidence": lambda c: plots.observed_incidence(c.cohort, ax=ax()),
    "plots.mean_trajectory": lambda c: plots.mean_trajectory(c.fit, ax=ax()),
    "plots.fitted_trajectories": lambda c: plots.fitted_trajectories(c.fit, c.cohort, ax=ax()),
    "plots.baseline_hazard": lambda c: plots.baseline_hazard(c.fit, cumulative=True, ax=ax()),
    "plots.marker_residuals": lambda c: plots.marker_residuals(c.fit, c.cohort, ax=ax()),
    "plots.patient": lambda c: plots.patient(
        c.fit, c.cohort.select(2), c.shift + 2, exams=c.at(2, 4), steps="hold", ax=ax()
    ),
}


def moved_back(result, shift):
    """A result with the shift taken off each of its times, and a plot as its limits and lines."""
    match result:
        case list():
            return [moved_back(part, shift) for part in result]
        case pd.DataFrame():
            times = result[[name for name in result if name in TIMES]]
            return result.assign(**times.map(lambda time: np.subtract(time, shift)))
        case _ if hasattr(result, "child_axes"):
            # A level line across the axes is drawn in fractions of their width.
            across = result.get_yaxis_transform()
            lines = [line for line in result.lines if line.get_transform() is not across]
            limits = [np.subtract(result.get_xlim(), shift), result.get_ylim()]
            points = [line.get_xydata() - [shift, 0] for line in lines]
            return [limits, points, moved_back(result.child_axes, shift)]
    return result


@functools.cache
def answer(name, shift):
    return moved_back(ASKED[name](clocked(shift)), shift)


@pytest.mark.parametrize("shift", [60, 2010])
@pytest.mark.parametrize("name", ASKED)
def test_a_shift_of_the_clock_changes_nothing(name, shift):
    """Warnings are errors here, so this also shows that no default grid is warned of."""
    expected = answer(name, 0)
    numbers = [cell for cell in calls.contents(expected) if isinstance(cell, float)]
    assert len({number for number in numbers if np.isfinite(number)}) > 1
    calls.assert_same(answer(name, shift), expected, tolerance=1e-6)


def test_a_patient_plot_names_a_calendar_landmark_in_full():
    c = clocked(2010)
    drawn = plots.patient(c.fit, c.cohort.select(1), 2012.25, until=2013, ax=ax())
    assert drawn.get_title("left") == "Known at time 2012.25"
