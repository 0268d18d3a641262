"""Advice on a cohort that does not suit its model, followed to the letter."""

import dataclasses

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
    edit,
    fit,
    likelihood,
    model,
    option,
    printed,
    refused,
    run,
    same,
    scores,
)
from scipy import stats

import mcicjm as jm

DEAD, FOUND = S.status == "death", S.status == "onset"
DEATH = jm.JointModel(events={"death": jm.Event("1", FLAT)})


@pytest.fixture(scope="module")
def clean():
    return likelihood(model(), cohort())


def at_rate(events, new, rate=0.1):
    """Log-likelihoods under one constant hazard for every event."""
    values = {(name, "log_rate"): np.log(rate) for name in events}
    return scores(jm.JointModel(events=events).at(values, new), new)


def exact(happened, time=S.time, rate=0.1):
    return np.log(rate) * happened - rate * time


def interval(found=FOUND, left=S.time / 2, right=S.time, rate=0.1):
    return np.log(
        np.exp(-rate * right) + found * (np.exp(-rate * left) - 2 * np.exp(-rate * right))
    )


def hidden(**options):
    return jm.HiddenEvent("1", FLAT, **{"sensitivity": 1} | options)


def test_other_statuses_are_censored_in_one_step():
    reasons = S.status.where(DEAD, np.resize(["alive", *"abcdefg"], len(S)))
    options = {"subjects": S.assign(status=reasons), "exams": None}
    words = "beside any that it lists already"
    message = refused(words, DEATH.prior_table, cohort(**options, censored=["alive"]))
    censored = ["alive", *option(message, "censored=")["censored"]]
    same(at_rate(DEATH.events, cohort(**options, censored=censored)), exact(DEAD))


def test_a_status_gets_an_event():
    new = cohort(exams=None)
    refused("add an event", DEATH.prior_table, new)
    same(
        at_rate(dict.fromkeys(["death", "onset"], jm.Event("1", FLAT)), new),
        exact(DEAD) + exact(FOUND),
    )


def test_the_watch_of_an_event_that_is_not_modelled():
    subjects = S.assign(status=np.where(DEAD, "death", "censored"), watched_until_stroke=1)
    message = refused("'stroke' was recorded", DEATH.prior_table, cohort(subjects, exams=None))
    new = cohort(subjects, exams=None, **option(message, "censored="))
    same(at_rate(DEATH.events, new), exact(DEAD))


MERGED = pd.concat([M.assign(drug="a"), M.assign(drug="b")])
CORES = pd.concat([E.assign(core=1), E.assign(core=2, positive=False)])
LATE = {"subjects": S.assign(entry=0.5), "entry_time": "entry"}


@pytest.mark.parametrize(
    ("words", "bad", "change", "right"),
    [
        ("Spell the two alike", {"subjects": S.replace({"death": "died"})},
         {"codes": {"died": "death", "onset": "onset"}}, {}),
        ("Give each status by name", {"subjects": S.assign(status=DEAD | FOUND)},
         {"subjects": S}, {}),
        ("is the status column named", {"subjects": S.rename(columns={"status": "why"})},
         {"status": "why"}, {}),
        ("add that exam", {"exams": E[~E.positive]}, {"exams": E}, {}),
        ("or correct the status", {"subjects": edit(S, 0, status="onset")}, {"subjects": S}, {}),
        ('leave out the columns…duplicates="drop"', {"measurements": MERGED},
         {"measurements": MERGED.drop(columns="drug"), "duplicates": "drop"}, {}),
        ('duplicates="keep"', {"measurements": MERGED}, {"duplicates": "keep"},
         {"measurements": pd.concat([M, M]), "duplicates": "keep"}),
        ("empty the repeated cells", {"measurements": MERGED},
         {"measurements": MERGED.assign(y=MERGED.y.where(MERGED.drug == "a"))}, {}),
        ("one row, positive if any part was", {"exams": CORES},
         {"exams": CORES.groupby(["id", "time"], as_index=False).positive.any()}, {}),
        ("Remove the negative ones",
         LATE | {"exams": (early := add(E, id=1, time=0.2, positive=0))},
         {"exams": early[early.time >= 0.5]}, LATE),
        ("recode or remove such exams", {"exams": (first := add(E, id=2, time=0, positive=1))},
         {"exams": first.assign(positive=first.positive.astype(bool) & (first.time > 0))}, {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)  # fmt: skip
def test_a_changed_cohort(words, bad, change, right, clean):
    refused(words, model().prior_table, cohort(**bad))
    expected = likelihood(model(), cohort(**right)) if right else clean
    same(likelihood(model(), cohort(**bad | change)), expected)


def test_a_positive_exam_before_entry_takes_its_subject_with_it():
    new = cohort(exams=add(E, id=1, time=0.2, positive=True), **LATE)
    refused("had the event before entry: leave that subject out", model().prior_table, new)
    same(new.select(S.id[1:]), cohort(**LATE).select(S.id[1:]))


def test_exams_are_intervals_or_the_event_itself():
    new, events = cohort(censored="death"), {"onset": jm.Event("1", FLAT)}
    message = refused("Use HiddenEvent(", jm.JointModel(events=events).prior_table, new)
    same(at_rate({"onset": hidden(**option(message, "sensitivity="))}, new), interval())
    same(at_rate(events, run(printed(message, "cohort.without"), cohort=new)), exact(FOUND))


def test_a_record_that_goes_on_after_a_positive_exam():
    new = cohort(S.assign(time=S.time + FOUND, status=np.where(FOUND, "death", "censored")))
    events = {"onset": hidden(), **DEATH.events}
    message = refused('or "continue"', jm.JointModel(events=events).prior_table, new)
    events["onset"] = hidden(**option(message, "after_positive="))
    same(at_rate(events, new), interval() + exact(False))
    events["onset"] = hidden(after_positive="continue")
    same(at_rate(events, new), interval() + exact(FOUND, S.time + FOUND))
    stale = cohort(S.assign(time=S.time + FOUND), censored="death")
    refused("must say how follow-up ended", jm.JointModel(events=events).prior_table, stale)


def test_a_negative_exam_after_a_positive_one():
    exams = pd.DataFrame({"id": 1, "time": [1, 2], "positive": [True, False]})
    new = cohort(S[:1].assign(time=2), None, exams)
    refused("Lower one of them", at_rate, {"onset": hidden(after_positive="continue")}, new)
    fallible = hidden(sensitivity=0.8, after_positive="continue")
    same(at_rate({"onset": fallible}, new), np.log(-np.expm1(-0.1) * 0.8 * 0.2))


def test_disease_at_entry():
    subjects = pd.DataFrame({"id": [1, 2], "time": [0, 2], "status": ["onset", "censored"]})
    new = cohort(subjects, None, subjects[["id", "time"]].assign(positive=[True, False]))
    refused("leave these subjects out, or allow…prevalence=", at_rate, {"onset": hidden()}, new)
    same(at_rate({"onset": hidden(prevalence=0.3)}, new), [np.log(0.3), np.log(0.7) - 0.2])
    same(at_rate({"onset": hidden()}, new.select(2)), -0.2)


def test_a_sensitivity_for_each_kind_of_exam():
    new = cohort(exams=E.assign(kind=np.resize(["mri", "saturation"], len(E))), censored="death")
    refused(
        "Add it to By(...)", at_rate, {"onset": hidden(sensitivity=jm.By("kind", {"mri": 1}))}, new
    )
    both = jm.By("kind", {"mri": 1, "saturation": 1})
    same(at_rate({"onset": hidden(sensitivity=both)}, new), interval())


def test_the_sensitivity_that_the_message_shows():
    message = refused("a number (1 for a perfect test)", jm.HiddenEvent, "1")
    uncertain = model(exam={"sensitivity": run(printed(message, "Prior("))})
    prior = uncertain.prior_table(cohort()).loc[("onset", "sensitivity"), "prior"]
    assert prior == "Uniform(lower=0.5, upper=0.9)"


def test_a_hazard_that_changes_at_onset_ends_with_its_register():
    subjects = S.assign(watched_until_death=S.time.where(DEAD, 0.75 * S.time))
    new, changing = cohort(subjects), model(death="onset(onset)")
    message = refused("end all follow-up there…remove the onset() term", changing.prior_table, new)
    cut = run(printed(message, "cohort.until"), cohort=new)
    same(cut.exit_time, subjects.watched_until_death)
    assert list(cut.status) == list(np.where(DEAD, "death", "censored"))
    events = {"onset": hidden(), **DEATH.events}
    # Those who died had a negative exam at their exit, and the others one at half of it.
    deaths = exact(DEAD, subjects.watched_until_death)
    values = {("onset", "log_rate"): np.log(0.1), ("death", "log_rate"): np.log(0.1)}
    changing = jm.JointModel(events=events | {"death": jm.Event("onset(onset)", FLAT)})
    idata = changing.at(values | {("death", "onset(onset)"): 0}, cut)
    same(scores(idata, cut), deaths - 0.1 * S.time.where(DEAD, S.time / 2))
    same(at_rate(events, new), deaths + interval())


def test_times_that_come_in_waves():
    right = np.resize([2.0, 4.0, 6.0], len(S))
    subjects = pd.DataFrame({"id": S.id, "time": right, "status": "death"})
    new = jm.Cohort(subjects)
    smooth = jm.JointModel(events={"death": jm.Event("1")})
    refused("Cohort.from_intervals…PiecewiseConstant([...])", smooth.prior_table, new)
    intervals = jm.Cohort.from_intervals(
        S[["id"]].assign(left=right - 2, right=right), event="death"
    )
    assert len(
        jm.JointModel(events={"death": jm.HiddenEvent("1", sensitivity=1)}).prior_table(intervals)
    )
    same(at_rate({"death": hidden()}, intervals), interval(True, right - 2, right))
    steps = jm.JointModel(events={"death": jm.Event("1", jm.PiecewiseConstant([3]))})
    idata = fit(steps, new)
    early, late = jm.baseline_hazard(idata, times=[1, 5])["hazard"]
    right = (
        np.log(np.where(right < 3, early, late))
        - np.minimum(right, 3) * early
        - (right - 3).clip(0) * late
    )
    same(scores(idata, new), right)


def test_an_event_at_time_zero():
    subjects = edit(S, 2, time=0)
    weibull = jm.JointModel(events={"death": jm.Event("1", jm.Weibull())})
    new = cohort(subjects, None, None, censored="onset")
    refused("Give a time above 0, or use another baseline", weibull.prior_table, new)
    same(at_rate(DEATH.events, new), exact(DEAD, subjects.time))
    new = cohort(subjects := edit(S, 2, time=0.01), None, None, censored="onset")
    idata = weibull.at({("death", "log_rate"): np.log(0.1), ("death", "shape"): 1}, new)
    same(scores(idata, new), exact(DEAD, subjects.time))


def test_a_marker_that_is_read_once():
    first = M[M.time == 0]
    new = cohort(S, first)
    words = 'by entry, use it as a covariate…random="0" and remove every link'
    refused(words, model().prior_table, new)
    covariate = jm.JointModel(events={"death": jm.Event("y", FLAT)})
    given = cohort(S.assign(y=first.y.to_numpy()), None, None, censored="onset")
    same(
        likelihood(covariate, cohort(S, first, None, censored="onset")),
        likelihood(covariate, given),
    )
    unlinked = jm.JointModel({"y": jm.Marker("y ~ 1", random="0")})
    idata = unlinked.at({("y", "Intercept"): 3, ("y", "sigma"): 2}, new)
    same(scores(idata, new), stats.norm.logpdf(first.y, 3, 2))


def one_marker(family, readings):
    """Each subject has one reading, and the marker no terms but an intercept."""
    visits = pd.DataFrame({"id": range(1, len(readings) + 1), "time": 0, "y": readings})
    marker = jm.Marker("y ~ 1", random="0", family=family)
    return jm.JointModel({"y": marker}), cohort(S[: len(readings)], visits, None)


@pytest.mark.parametrize(
    ("family", "readings", "words", "right"),
    [
        (jm.Gamma(), ["<1", "2", "3"], "Use Gaussian() or StudentT()",
         [stats.norm.logcdf(1), *stats.norm.logpdf([2, 3])]),
        (jm.Poisson(), [0.5, 2, 3], "choose another family", stats.norm.logpdf([0.5, 2, 3])),
    ],
)  # fmt: skip
def test_another_family(family, readings, words, right):
    bad, new = one_marker(family, readings)
    refused(words, bad.prior_table, new)
    gaussian, _ = one_marker(jm.Gaussian(), readings)
    same(scores(gaussian.at({("y", "Intercept"): 0, ("y", "sigma"): 1}, new), new), right)


def test_the_order_of_categories():
    levels = ["low", "mid", "high"]
    visits = M.assign(y=np.resize(levels, len(M)), rank=np.resize([0, 1, 2], len(M)))

    def graded(column, **options):
        return jm.JointModel({"y": jm.Marker(f"{column} ~ time", family=jm.Ordinal(**options))})

    new = cohort(S, visits)
    refused("from lowest to highest in Ordinal(levels=[...])", graded("y").prior_table, new)
    same(likelihood(graded("y", levels=levels), new), likelihood(graded("rank"), new))


def test_a_gap_in_a_covariate_is_summed_over():
    new = cohort(edit(S, 2, sex=None), None, None, censored="onset")
    by_sex = {"death": jm.Event("sex", FLAT)}
    message = refused("have it modelled", jm.JointModel(events=by_sex).prior_table, new)
    modelled = jm.JointModel(events=by_sex, **option(message, "missing="))
    values = {("death", "log_rate"): np.log(0.1), ("death", "sex[T.m]"): np.log(2)}
    complete = jm.JointModel(events=by_sex).at(values, cohort(S, None, None, censored="onset"))
    refused('fit a model that has missing={"sex": Covariate(...)}', scores, complete, new)
    stated = dataclasses.replace(modelled, missing={"sex": jm.Covariate("1")})
    right = exact(DEAD, rate=np.where(S.sex == "m", 0.2, 0.1))
    right[2] = np.log(np.exp(exact(True, S.time[2], np.array([0.1, 0.2]))).mean())
    for one in (modelled, stated):
        same(scores(one.at(values | {("p(sex=m)", "Intercept"): 0}, new), new), right)


def test_an_incomplete_covariate_gets_one_scale_or_a_column_of_groups():
    subjects = edit(S, 2, w=np.nan)
    subjects = subjects.assign(
        log_w=np.log(subjects.w), high=(subjects.w > 1.5).where(subjects.w > 0)
    )
    new = cohort(subjects)
    words = "the same plain term, such as w or log(w)…any grouping a column of its own"
    refused(words, model("log(y) ~ time + log(w)", "w", missing="model").prior_table, new)
    same(
        *(
            likelihood(model(f"log(y) ~ time + {w}", w, missing="model"), new)
            for w in ("log(w)", "log_w")
        )
    )


def test_a_prior_for_a_fixed_sensitivity():
    prior = jm.Prior("Beta", alpha=8, beta=2)
    misplaced = model(priors={("onset", "sensitivity"): prior})
    refused("give its prior in place of the number", misplaced.prior_table, cohort())
    table = model(exam={"sensitivity": prior}).prior_table(cohort())
    assert table.loc[("onset", "sensitivity"), "prior"] == str(prior)


@pytest.mark.parametrize(
    ("words", "key", "bad", "good"),
    [
        ("such as a TruncatedNormal", ("y", "sigma"), jm.Prior("Normal", mu=1, sigma=1),
         jm.Prior("TruncatedNormal", mu=1, sigma=1, lower=0)),
        ('Prior("LKJ", eta=...)', ("random", "correlation"), jm.Prior("Normal", mu=0, sigma=1),
         jm.Prior("LKJ", eta=1)),
    ],
)  # fmt: skip
def test_a_prior_of_the_right_kind(words, key, bad, good):
    refused(words, model(random="time", priors={key: bad}).prior_table, cohort())
    idata = model(random="time", priors={key: good}).sample_prior(cohort(), random_seed=1)
    table = jm.summary(idata)
    row = table.loc[key] if key in table.index else table.iloc[-1]
    right = stats.truncnorm(-1, np.inf, 1) if key == ("y", "sigma") else stats.uniform(-1, 2)
    assert abs(row["mean"] - right.mean()) < 4 * right.std() / np.sqrt(1000)
    assert row["sd"] == pytest.approx(right.std(), rel=0.1)


def test_values_on_knots_name_their_fit_or_their_cohort():
    curved, other = model("log(y) ~ ns(time, df=2)", jm.Event("x")), cohort().select(S.id[:18])
    idata = fit(curved, cohort())
    words = 'summary(idata, baseline=True)["mean"]'
    refused(words, curved.at, jm.summary(idata), other)
    message = refused(words, curved.at, jm.summary(idata)["mean"], other)
    means = run(printed(message, words), idata=idata)
    same(scores(curved.at(means, other), other), scores(idata, other))
    values = dict(means)
    refused("give that as knots=…give the cohort as knots= too", curved.at, values, other)
    same(scores(curved.at(values, other, knots=idata), other), scores(idata, other))
    whole = cohort()
    same(scores(curved.at(values, whole, knots=whole), other), scores(idata, other))


def test_values_given_whole():
    steps = model(death=jm.Event("1", jm.PSpline(df=5)), random="time")
    values = {("y", "Intercept"): 1, ("y", "time"): 0, ("y", "sigma"): 1}
    values |= {("onset", "log_rate"): -3, ("onset", "value(y)"): 0}
    refused("as (\"event\", \"log_baseline\")…('random', 'covariance')", steps.at, values, cohort())
    values |= {("death", "log_baseline"): [-2] * 5, ("random", "covariance"): [[4, 1], [1, 1]]}
    idata = steps.at(values, cohort())
    same(jm.baseline_hazard(idata, times=[1, 5], event="death")["hazard"], np.exp([-2, -2]))
    same(jm.summary(idata).loc["random", "mean"], [2, 1, 0.5])


def test_incomplete_covariates_are_modelled_in_order():
    new = cohort(edit(edit(S, 2, x=np.nan), 3, w=np.nan), None, None, censored="onset")
    events = {"death": jm.Event("x + w", FLAT)}
    missing = {"x": jm.Covariate("w"), "w": jm.Covariate("1")}
    refused(
        "only those after it in missing=",
        jm.JointModel(events=events, missing=missing).prior_table,
        new,
    )
    table = jm.JointModel(events=events, missing=dict(reversed(missing.items()))).prior_table(new)
    assert [list(table.loc[f"p({name})"].index) for name in "wx"] == [
        ["Intercept", "sigma"],
        ["Intercept", "w", "sigma"],
    ]


@pytest.mark.parametrize(
    ("words", "bad", "good", "right"),
    [
        ("Rename the covariate", ("y ~ sigma", "x"), ("y ~ renamed", "x"), ("y ~ w", "x")),
        ("Rescale the marker", ("big ~ 1", "exp(value(y))"), ("I(big / 1000) ~ 1", "exp(value(y))"),
         ("y ~ 1", "exp(value(y))")),
    ],
)  # fmt: skip
def test_a_name_or_a_scale_is_changed(words, bad, good, right):
    new = cohort(S.assign(sigma=S.w, renamed=S.w), M.assign(big=1000 * M.y))
    refused(words, lambda: model(*bad).prior_table(new))
    found, right = (fit(model(*formulas), new) for formulas in (good, right))
    same(jm.summary(found)["mean"], jm.summary(right)["mean"])


def test_an_event_or_a_marker_with_no_data_is_left_out(clean):
    new = cohort(S, M.assign(z=np.nan))
    more = dataclasses.replace(model(), events={**model().events, "stroke": jm.Event("1")})
    refused("or leave the event out of the model", more.prior_table, new)
    more = dataclasses.replace(model(), markers={**model().markers, "z": jm.Marker("z ~ 1")})
    refused("Check its column, or leave it out", more.prior_table, new)
    refused("is empty. Leave it out", model("log(y) ~ z").prior_table, new)
    same(likelihood(model(), new), clean)


def test_a_marker_name_for_a_column_with_a_space():
    new, marker = cohort(S, M.rename(columns={"y": "my y"})), jm.Marker('log(Q("my y")) ~ time')
    refused("the column may keep its own name", jm.JointModel, {"my y": marker})
    same(likelihood(model(marker), new), likelihood(model(), cohort()))


def test_a_fixed_value_is_changed_in_the_model():
    new, values = cohort(censored="death"), {("onset", "log_rate"): np.log(0.1)}
    fallible = jm.JointModel(events={"onset": hidden(sensitivity=0.8)})
    refused("Change it there", fallible.at, values | {("onset", "sensitivity"): 1}, new)
    same(at_rate({"onset": hidden(sensitivity=1)}, new), interval())


def test_an_exact_time_among_intervals():
    ends = pd.DataFrame({"id": [1, 2], "left": [1, 2], "right": [3, 2]})
    new = jm.Cohort.from_intervals(ends, event="onset")
    message = refused("exams that never err", at_rate, {"onset": hidden(sensitivity=0.8)}, new)
    found = at_rate({"onset": hidden(**option(message, "sensitivity="))}, new)
    same(found, [interval(True, 1, 3), exact(True, 2)])


def test_an_exam_that_tells_nothing_gets_a_narrower_prior():
    def vague(lower):
        prior = jm.Prior("Uniform", lower=lower, upper=1)
        return model(exam={"sensitivity": prior, "specificity": 0.9}).prior_table(cohort())

    refused("Raise the values, or narrow the priors", vague, 0.05)
    assert vague(0.5).loc[("onset", "sensitivity"), "prior"] == "Uniform(lower=0.5, upper=1)"
