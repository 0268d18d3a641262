"""Default knots and priors on other clocks, with wild values, trends, peaks and tied times."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
import study_designs as designs
from numpy.testing import assert_allclose

import mcicjm as jm
from mcicjm.design import Design, make_arrays, plan_priors
from mcicjm.design.spreads import is_ordinary
from mcicjm.fits.diagnostics import held_by_priors
from mcicjm.inference.graph import Posterior
from mcicjm.likelihood import Evaluator, Sites, interpret

EVENTS = {"death": jm.Event("x + value(y)")}
MODEL, LINK = jm.JointModel(designs.LINE, EVENTS), ("death", "value(y)")
ALONE = jm.JointModel(events={"death": jm.Event("1")})


def plan_of(model, cohort):
    return plan_priors(make_arrays(*Design.learn(model, cohort)))


def scales(model, *tables):
    priors = {s.key: s.unknown.prior.parameters for s in plan_of(model, jm.Cohort(*tables)).sources}
    return pd.Series({key: own["sigma"] for key, own in priors.items() if "sigma" in own})


def shifted(shift):
    subjects, visits = designs.PREVALENT.tables(np.random.default_rng(1), n=60)
    subjects["c"] = np.where(subjects.id % 4, np.sin(subjects.id), np.nan)
    subjects[["entry", "time"]] += shift
    visits = visits.assign(time=visits.time + shift, z=np.cos(visits.y))
    return jm.Cohort(subjects, visits, entry_time="entry")


SHARED = {"z": jm.Marker("z ~ time", random=jm.Shared("y"))}
CLOCK_MODELS = {
    "line": designs.PREVALENT.model,
    "splines": jm.JointModel(
        {"y": jm.Marker("y ~ ns(time, df=3)", random="ns(time, df=2)")},
        {"death": jm.Event("area(y) + slope(y) + x:ns(time, df=2)", jm.PiecewiseConstant(3))},
    ),
    "polynomials": jm.JointModel(
        {"y": jm.Marker("y ~ x * time + I(time**2)", random="time")},
        {"death": jm.Event("x + x:time + value(y)", frailty=True)},
    ),
    "shared": jm.JointModel(
        designs.LINE | SHARED, {"death": jm.Event("c + random(y)")}, missing="model"
    ),
}


def log_densities(model, cohort):
    """The posterior's, at three fixed points of the sampler's own coordinates."""
    arrays, plan = model._prepare(cohort)
    posterior, rng = Posterior(arrays, plan), np.random.default_rng(0)
    pymc_model = posterior.model
    outputs = [pymc_model.logp(), *posterior.as_values([posterior.parameters])]
    function, start = interpret(pymc_model.value_vars, outputs), []
    for variable in pymc_model.free_RVs:
        dims = pymc_model.named_vars_to_dims[variable.name]
        start.append(np.zeros([len(pymc_model.coords[dim]) for dim in dims]))
    sites = Sites(Evaluator(arrays))
    sites.update(function(*start)[1], 2)
    posterior.use_sites(sites.sites)
    return [function(*(x + rng.normal(0, 0.01, x.shape) for x in start))[0] for _ in range(3)]


@pytest.mark.parametrize("name", CLOCK_MODELS)
def test_the_sampler_sees_the_same_density_on_any_clock(name):
    """So neither the posterior nor its convergence can depend on where the clock starts."""
    found = [log_densities(CLOCK_MODELS[name], shifted(shift)) for shift in (0, 60, 2010)]
    assert np.isfinite(found).all()
    assert np.ptp(found[0]) > 1
    assert_allclose(found[1:], [found[0]] * 2, rtol=1e-6)


def test_a_stated_prior_is_on_the_intercept_at_time_0():
    prior = {("random", "sd[y:Intercept]"): jm.Prior("Uniform", lower=5, upper=5.01)}
    model = dataclasses.replace(designs.PREVALENT.model, priors=prior)
    table = jm.summary(model.sample_prior(shifted(60), draws=20, random_seed=1))
    assert table.loc[("random", "sd[y:Intercept]"), "mean"] == pytest.approx(5.005, abs=0.005)


def test_a_spline_of_time_covers_readings_before_entry():
    subjects, visits = designs.creatinine_tables(np.random.default_rng(0), n=40)
    cohort = jm.Cohort(subjects, visits.assign(time=visits.time - 3))
    design = Design.learn(jm.JointModel({"y": jm.Marker("y ~ ns(time, df=3)")}), cohort)[0]
    (learnt,) = design.factors()[0].memory["transforms"].values()
    assert learnt["boundary"] == [-3, design.clock.end]
    assert 0 < design.clock.end - cohort.exit_time.max() < 0.4 * cohort.exit_time.std()


def test_one_wild_value_moves_no_prior():
    subjects, visits = designs.creatinine_tables(np.random.default_rng(0))
    clean = scales(MODEL, subjects, visits)
    assert clean[LINK] == pytest.approx(2.5 / visits.y.std(), rel=0.1)
    wild = scales(MODEL, subjects, visits.assign(y=visits.y.mask(visits.index == 9, 999)))
    assert_allclose(wild, clean, rtol=0.01)
    wild = scales(MODEL, subjects.assign(x=subjects.x.mask(subjects.id == 9, -999)), visits)
    assert_allclose(wild, clean, rtol=0.01)


def test_what_counts_as_wild():
    rng = np.random.default_rng(0)
    for values in (rng.normal(size=5000), np.r_[np.zeros(500), 1], rng.poisson(0.05, 900)):
        assert is_ordinary(values).all()
    assert is_ordinary(np.r_[np.zeros(300), np.ones(20), 999]).tolist() == [True] * 320 + [False]


@pytest.mark.parametrize("baseline", [jm.PSpline(), jm.PiecewiseConstant(40)])
def test_a_common_trend_restrains_no_coefficient(baseline):
    """Under the prior, the association leaves the average child's hazard as it is."""
    subjects, visits = designs.height_tables(np.random.default_rng(0), n=2000)
    visits["y"] -= 0.2 * visits.time**2
    marker = jm.Marker("y ~ time + I(time**2)", random="time")
    model = jm.JointModel({"y": marker}, {"death": jm.Event("value(y)", baseline)})
    design = Design.learn(model, jm.Cohort(subjects, visits))[0]
    hazard, plan = design.hazards["death"], plan_of(model, jm.Cohort(subjects, visits))
    (source,) = (source for source in plan.sources if source.key == LINK)
    assert source.unknown.prior.parameters["sigma"] == pytest.approx(2.5 / 4.5, rel=0.1)
    weights = [source.moves[hazard.first_weight + k] for k in range(len(hazard.baseline.names()))]
    time = np.linspace(0.5, 10, 20)
    offset = hazard.baseline.basis(time) @ weights + 85 + 6 * time - 0.2 * time**2
    assert np.abs(offset).max() < (0.5 if isinstance(baseline, jm.PSpline) else 2)


def test_a_coefficient_that_its_prior_holds_is_named():
    """Normal likelihoods with known SDs: one sharp, one vague, and one far out in the prior."""
    plan = plan_of(MODEL, jm.Cohort(*designs.creatinine_tables(np.random.default_rng(0))))
    (prior,) = (s.unknown.prior.parameters["sigma"] for s in plan.sources if s.key == LINK)

    def named(estimate, error):
        draws = np.random.default_rng(0).normal(0, 1e-3, (4000, len(plan.layout)))
        kept = 1 / (1 + error**2)
        draws[:, plan.layout.position[LINK]] *= 1e3 * prior * error * kept**0.5
        draws[:, plan.layout.position[LINK]] += prior * estimate * kept
        return held_by_priors(plan, draws)

    assert named(1, 0.1) == []
    assert "death: value(y)" in named(0, 1)[0]
    assert "about 4%" in named(4, 0.2)[0]


def focus_of(death, end, entry=0.0):
    subjects = {"id": range(len(death)), "time": np.minimum(death, end), "status": death < end}
    cohort = jm.Cohort(pd.DataFrame(subjects).assign(entry=entry), entry_time="entry")
    return Design.learn(ALONE, cohort)[0].hazards["death"].baseline.focus


def test_knots_crowd_where_the_hazard_is_sharp():
    rng, n = np.random.default_rng(0), 2000
    steady, sudden = rng.exponential(25, n), rng.random(n) < 0.12
    early = np.where(sudden, rng.exponential(0.03, n), steady)
    assert focus_of(early, 10)[0] == 0
    assert focus_of(early, 10)[1] < 0.1
    assert_allclose(
        focus_of(early + 2010, 2020, entry=2010.0), np.add(focus_of(early, 10), [2010, 0])
    )
    centre, width = focus_of(
        np.where(sudden, np.minimum(rng.normal(4, 0.1, n), steady), steady), 10
    )
    assert abs(centre - 4) < 0.15
    assert width < 0.4
    assert focus_of(np.log1p(rng.exponential(size=n) * 40) / 0.4, 10) is None
    # Knots stay two steps apart on a grid of months.
    axis = jm.PSpline(end=10, focus=focus_of(np.ceil(early * 12) / 12, 10)).axis
    assert np.diff(axis.time(np.linspace(0, 1, 10))).min() >= 2 / 12


@pytest.mark.parametrize("baseline", [jm.PSpline(), jm.Weibull()])
def test_times_on_waves_are_refused_and_the_remedy_gives_the_rate(baseline):
    wave = np.ceil(np.random.default_rng(0).exponential(2, 3000))
    subjects = pd.DataFrame({"id": range(3000), "time": np.minimum(wave, 3), "status": wave <= 3})
    with pytest.raises(jm.DataError, match=r"heavily tied.*1\.0, 2\.0, 3\.0.*from_intervals"):
        jm.JointModel(events={"death": jm.Event("1", baseline)}).prior_table(jm.Cohort(subjects))

    ends = {"left": np.minimum(wave - 1, 3), "right": np.where(wave <= 3, wave, np.nan)}
    cohort = jm.Cohort.from_intervals(subjects[["id"]].assign(**ends), event="death")
    jm.JointModel(events={"death": jm.HiddenEvent("1", baseline, sensitivity=1)}).prior_table(
        cohort
    )
    model = jm.JointModel(events={"death": jm.HiddenEvent("1", jm.Exponential(), sensitivity=1)})
    fits = [model.at({("death", "log_rate"): np.log(rate)}, cohort) for rate in (0.45, 0.5, 0.55)]
    assert np.argmax([jm.held_out_score(fit, cohort).elpd_i.sum() for fit in fits]) == 1


def test_a_weibull_is_refused_in_calendar_time():
    model = jm.JointModel(events={"death": jm.Event("x", jm.Weibull())})
    assert ("death", "shape") in model.prior_table(shifted(60)).index
    with pytest.raises(jm.ModelError, match="power of the time itself"):
        model.prior_table(shifted(2010))


@pytest.mark.parametrize(
    ("times", "df"),
    [
        (lambda rng, t: np.ceil(t) + rng.uniform(-0.03, 0.03, len(t)), None),
        (lambda rng, t: np.ceil(t * 4) / 4, 11),
        (lambda rng, t: np.where(rng.random(len(t)) < 0.3, t / 200, t), 12),
        (lambda rng, t: t / 4 + 1.5, 12),
    ],
    ids=["near waves", "twelve steps", "early peak", "latency"],
)
def test_which_times_count_as_waves(times, df):
    rng = np.random.default_rng(0)
    death = times(rng, rng.exponential(6, 600))
    table = pd.DataFrame({"id": range(600), "time": np.minimum(death, 3.1), "status": death < 3.1})
    if df is None:
        with pytest.raises(jm.DataError, match="heavily tied"):
            ALONE.prior_table(jm.Cohort(table))
    else:
        assert ALONE._prepare(jm.Cohort(table))[0].design.hazards["death"].baseline.df == df


@pytest.mark.parametrize(("family", "widest"), [(jm.Bernoulli(), 1.5), (jm.Poisson(), 3)])
def test_a_marker_that_is_mostly_zero_keeps_the_prior_of_its_link(family, widest):
    rng = np.random.default_rng(0)
    subjects, visits = designs.creatinine_tables(rng)
    model = jm.JointModel({"y": jm.Marker("y ~ time", family=family)}, EVENTS)
    assert (
        scales(model, subjects, visits.assign(y=rng.binomial(1, 0.05, len(visits))))[LINK] < widest
    )


def test_a_random_square_of_calendar_time_is_refused_with_a_remedy():
    def model(terms):
        return jm.JointModel({"y": jm.Marker("y ~ time", random=terms)}, EVENTS)

    with pytest.raises(jm.ModelError, match=r"I\(\(time - 2010\)\*\*2\)"):
        model("time + I(time**2)").prior_table(shifted(2010))
    found = [
        log_densities(model(f"I(time - {shift}) + I((time - {shift})**2)"), shifted(shift))
        for shift in (0, 2010)
    ]
    assert_allclose(*found, rtol=1e-6)


def test_events_at_the_very_start_get_a_step_of_time_at_risk():
    """Otherwise the likelihood would rise without limit as a spike there narrows."""
    rng = np.random.default_rng(0)
    days = np.where(rng.random(400) < 0.1, 0, np.ceil(rng.exponential(3650, 400)))
    table = pd.DataFrame({"id": range(400), "time": np.minimum(days, 1800), "status": days < 1800})
    baseline = ALONE._prepare(jm.Cohort(table))[0].design.hazards["death"].baseline
    assert baseline.start == 1
    assert baseline.basis(np.array([0, 0.5, 1]))[:, 0].tolist() == [1, 1, 1]


def test_disease_found_at_entry_does_not_shape_the_knots():
    rng = np.random.default_rng(0)
    onset = np.where(rng.random(500) < 0.2, 0, rng.exponential(10, 500))
    exams = pd.DataFrame({"id": np.repeat(range(500), 6), "time": np.tile(np.arange(6.0), 500)})
    exams["time"] *= rng.uniform(0.9, 1, 3000)
    exams["positive"] = exams.time >= onset[exams.id]
    cohort = jm.Cohort(pd.DataFrame({"id": range(500), "time": 5.0}), None, exams)
    event = jm.HiddenEvent(sensitivity=1, prevalence=0.2, after_positive="stop")
    baseline = Design.learn(jm.JointModel(events={"ill": event}), cohort)[0].hazards["ill"].baseline
    assert baseline.start == 0
    assert baseline.focus is None or baseline.focus[1] > 0.5
