"""Advice on formulas, followed to the letter, gives the likelihood of columns made by hand."""

import re

import numpy as np
import pandas as pd
import pytest
from remedies.following import (
    FLAT,
    E,
    M,
    S,
    add,
    cohort,
    likelihood,
    model,
    printed,
    refused,
    same,
    scores,
)

import mcicjm as jm

x = S.x + 1
BY_HAND = S.assign(
    x=x, a=x, b=S.w, x2=x**2, ratio=x / S.w, gap=x - S.w, centred=x - x.mean(),
    band=((x > 1) & (x < 2)) * 1, female=(S.sex == "f") * 1, condition=x > 1,
    picked=x.where(x > 1, S.w), y0=M.groupby("id").y.first().to_numpy(), one="all",
    **{"alk.phos": S.w, "my column": S.w},
)  # fmt: skip
VISITS = M.assign(log_dose=np.log(M.dose), shifted=M.y + M.dose)
COHORT = cohort(BY_HAND, VISITS, None, censored="onset")


def written(death="x", marker=None, random=None):
    """A model of death, with a marker only if a formula needs it."""
    needed = marker or random or re.search(r"\(y\b", death)
    markers = {"y": jm.Marker(marker or "log(y) ~ time", random or "time")} if needed else {}
    return jm.JointModel(markers, {"death": jm.Event(death, FLAT)})


def check(**parts):
    return written(**parts).prior_table(COHORT)


@pytest.mark.parametrize(
    ("bad", "advice", "right"),
    [
        ("x^2", "I(x**2)", "x2"),
        ("I(x^2)", "I(x**2)", "x2"),
        ("x**2", "I(x**2)", "x2"),
        ("x:x", "I(x**2)", "x2"),
        ("poly(x, 2)", "x + I(x**2)", "x + x2"),
        ("a / b", "I(a / b)", "ratio"),
        ("a / b", "a + a:b", "a + I(a * b)"),
        ("a - b", "I(a - b)", "gap"),
        ("I(x - x.mean())", "center(x)", "centred"),
        ("I(1 < x < 2)", "I((x > 1) & (x < 2))", "band"),
        ("I(2 * sex)", 'I(sex == "f")', "female"),
        ("ifelse(condition, a, b)", "where(condition, a, b)", "picked"),
        ("alk.phos", 'Q("alk.phos")', "w"),
        ("my column", 'Q("my column")', "w"),
        ("Q(w)", 'Q("my column")', "w"),
        ("as.numeric(x > 1)", "I(x > 1)", "condition"),
        ("`my column`", 'Q("my column")', "w"),
        ("step(log(dose))", "log(step(dose))", "step(log_dose)"),
        ("dose", "step(dose)", "log(exp(step(dose)))"),
        ("value(y)**2", "square(value(y))", None),
        ("I(value(y)**2)", "square(value(y))", None),
        ("value(y):value(y)", "square(value(y))", None),
    ],
)
def test_a_term_that_the_message_prints(bad, advice, right):
    refused(advice, check, death=bad)
    if right is not None:
        same(likelihood(written(advice), COHORT), likelihood(written(right), COHORT))
        return
    # Everyone's trajectory is 2, so the hazard is constant.
    squared = jm.JointModel({"y": jm.Marker("y ~ 1")}, {"death": jm.Event(advice, FLAT)})
    values = {("y", "Intercept"): 2, ("y", "sigma"): 1, ("random", "covariance"): 1e-20}
    values |= {("death", advice): 0.25, ("death", "log_rate"): -3}
    new = cohort(exams=None, censored="onset")
    found = scores(squared.at(values, new), new, part="events")
    same(found, -2 * (S.status == "death") - np.exp(-2) * S.time)


@pytest.mark.parametrize(
    ("part", "bad", "words", "mended", "right"),
    [
        ("death", "bs(x, df=1)", "write ns(x, df=3)", "ns(x, df=1)", "x"),
        ("death", "ns(x)", "give df= as a whole number", "ns(x, df=1)", "x"),
        ("death", "ns(x, knots=mine)", "with an f-string", f"ns(x, knots={[]})", "x"),
        ("death", "ns(x, df=5, knots=[1])", "Leave it out", "ns(x, knots=[1])", "ns(x, 2, [1])"),
        ("death", "ns(band, df=3)", "Lower df", "ns(band, df=1)", "band"),
        ("death", "x + one", "Leave it out", "x", "a"),
        ("death", "x + I(0 * w)", "Leave it out", "x", "a"),
        ("death", "x + w + gap", "Leave one out", "x + w", "a + b"),
        ("death", "x + status", "Remove it from the formula", "x", "a"),
        ("death", "change(y)", "change(marker, window, lag=0)", "change(y, 1, lag=0)", "slope(y)"),
        ("death", "as.factor(female)", "write C(x)", "C(female)", "female"),
        ("death", "relevel(sex, 'm')", 'C(x, reference="b")', 'C(sex, reference="m")', "female"),
        ("death", "x + (1 | sex)", "C(sex) for a hazard ratio", "x + C(sex)", "x + I(1 - female)"),
        ("death", "centre %in% ab", 'I((x == "a") | (x == "b"))',
         'I((centre == "a") | (centre == "b"))', 'I(centre != "c")'),
        ("death", "ns(x, df=1, B=c(-9, 9))", "boundary=[", "ns(x, df=1, boundary=[-9, 9])", "x"),
        ("marker", "y ~ log(time)", "log(time + 1)", "y ~ log(time + 1)", "y ~ log1p(time)"),
        ("random", "time | id", "random='time'", "time", "1 + time"),
        ("marker", "y + dose ~ 1", "Put arithmetic in I()", "I(y + dose) ~ 1", "shifted ~ 1"),
        ("marker", "y ~ y", "a baseline value a column", "y ~ y0", "y ~ I(y0)"),
        ("marker", "y ~ time + id", "in the random effects", "y ~ time", "y ~ 1 + time"),
        ("random", "centre", 'random="0 + C(group)"', "0 + C(centre)", "0 + centre"),
    ],
    ids=lambda value: value[:24],
)  # fmt: skip
def test_a_formula_that_is_rewritten(part, bad, words, mended, right):
    refused(words, check, **{part: bad})
    same(*(likelihood(written(**{part: formula}), COHORT) for formula in (mended, right)))


def test_a_step_is_the_hazard_of_the_last_value():
    new = cohort(exams=None, censored="onset")
    alone = jm.JointModel(events={"death": jm.Event("dose", FLAT)})
    term = printed(refused("set from outside", alone.prior_table, new), "step(")
    alone = jm.JointModel(events={"death": jm.Event(term, FLAT)})
    idata = alone.at({("death", term): 0.5, ("death", "log_rate"): -3}, new)
    log_hazard = 0.5 * M.dose.to_numpy().reshape(-1, 4) - 3
    right = log_hazard[:, -1] * (S.status == "death") - np.exp(log_hazard).mean(axis=1) * S.time
    same(scores(idata, new), right)


def test_a_step_gets_its_value_at_entry():
    later, first = M[M.time > 0], M[M.time == 0]
    subjects = S.assign(first=first.dose.to_numpy())
    new, right = (cohort(subjects, t, None, censored="onset") for t in (later, M))
    words = "Add a row to measurements that gives 'dose' at entry…or a column of subjects"
    refused(words, written("step(dose)").prior_table, new)
    same(
        likelihood(written("step(dose, before=first)"), new),
        likelihood(written("step(dose)"), right),
    )


def test_the_exit_time_in_place_of_the_time_of_a_reading():
    new = cohort(
        S, *(t.rename(columns={"time": "day"}) for t in (M, E)), time="day", exit_time="time"
    )
    refused("For a trend over time, write 'day' in its place", model().prior_table, new)
    same(likelihood(model("log(y) ~ day"), new), likelihood(model(), cohort()))


def test_two_values_of_a_step_at_one_time():
    visits, stepped = add(M, id=1, time=0, dose=9), model(death="step(dose)")
    refused("Keep one of them in measurements", stepped.prior_table, cohort(S, visits))
    visits.loc[len(M), "dose"] = np.nan
    same(likelihood(stepped, cohort(S, visits)), likelihood(stepped, cohort()))


def test_powers_of_a_covariate_far_from_zero_are_centred():
    new = cohort(BY_HAND.assign(year=x + 1e6), None, None, censored="onset")
    refused("center() a covariate", written("year + I(year**2)").prior_table, new)
    formulas = "center(year) + I(center(year)**2)", "centred + I(centred**2)"
    same(*(likelihood(written(formula), new) for formula in formulas))


def on_a_calendar(start):
    tables = [t.assign(time=t.time + start) for t in (S, M, E)]
    return cohort(tables[0].assign(entry=start), *tables[1:], entry_time="entry")


def test_powers_of_time_are_counted_from_the_start():
    powers, late = "time + I(time**2)", on_a_calendar(100_000)
    message = refused("Count them from its start", model(random=powers).prior_table, late)
    moved = f"{printed(message, 'I(time')} + {printed(message, 'I((time')}"
    same(
        likelihood(model("log(y) ~ 1", random=moved), late),
        likelihood(model("log(y) ~ 1", random=powers), cohort()),
    )


def test_a_weibull_hazard_on_a_calendar():
    weibull, late = model(death=jm.Event("x", jm.Weibull())), on_a_calendar(2000)
    refused("Use the default baseline, or count all times from when", weibull.prior_table, late)
    same(likelihood(weibull, on_a_calendar(0)), likelihood(weibull, cohort()))
    default = model("log(y) ~ 1", death=jm.Event("x"))
    same(likelihood(default, late), likelihood(default, cohort()))


def test_too_many_levels_are_grouped_or_numbers():
    subjects = pd.DataFrame({"id": range(210), "time": 1, "status": np.resize([1, 1, 0], 210)})
    new = jm.Cohort(subjects.assign(k=range(210), half=subjects.id >= 105))
    refused("Group them. Only if they are quantities", written("C(k)").prior_table, new)
    same(likelihood(written("C(half)"), new), likelihood(written("I(k >= 105)"), new))
    same(likelihood(written("k"), new), likelihood(written("I(k / 100)"), new))
