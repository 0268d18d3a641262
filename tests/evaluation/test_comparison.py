"""Marginal likelihoods against brute force, and LOO against closed forms."""

import dataclasses
import json

import arviz as az
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from prediction.cases import EXAMS, READINGS, Solution, record, rich
from scipy import special, stats

import mcicjm as jm
from mcicjm.fits import design_of, make_fit, parameter_draws
from mcicjm.fits.totals import TOTALS, cohort_totals

NODES, WEIGHTS = np.polynomial.hermite_e.hermegauss(120)
WEIGHTS = WEIGHTS / WEIGHTS.sum()
U, V = NODES[:, None], NODES[None, :]


def expectation(values):
    """Over two independent standard normals, U and V."""
    return WEIGHTS @ np.broadcast_to(values, (len(NODES), len(NODES))) @ WEIGHTS


def scored(idata, cohort, part="all"):
    group = jm.with_log_likelihood(idata, cohort, part=part, samples=4096)["log_likelihood"]
    (values,) = group.data_vars.values()
    return values.to_numpy()[0, 0]


def small_cohort(y=None, unit="years", **columns):
    rng = np.random.default_rng(3)
    subjects = pd.DataFrame(
        {"id": range(6), "time": [2.5, 3, 4, 2.2, 5, 3.5], "status": ["death", "censored"] * 3}
    )
    visits = pd.DataFrame({"id": np.repeat(range(5), 3), "time": [0, 1, 2.0] * 5})
    visits["y"] = np.exp(rng.normal(0.3, 0.7, 15)) if y is None else y
    visits["b"] = rng.binomial(1, 0.5, 15)
    visits["w"] = np.where(np.arange(15) % 4 == 1, np.nan, rng.normal(size=15))
    return jm.Cohort(subjects.assign(**columns), visits, unit=unit)


def each_subject(cohort):
    visits = cohort.measurements
    return [(row, visits[visits["id"] == row.id]) for row in cohort.subjects.itertuples()]


def test_a_linear_mixed_model_has_its_closed_form_on_the_scale_of_the_column():
    cohort, covariance = small_cohort(), np.array([[0.5, 0.1], [0.1, 0.2]])
    values = {("y", "Intercept"): 0.2, ("y", "time"): 0.1, ("y", "sigma"): 0.4}
    model = jm.JointModel({"y": jm.Marker("log(y) ~ time", random="time")})
    idata = model.at(values | {("random", "covariance"): covariance}, cohort)
    exact = np.zeros(6)
    for k, (_, own) in enumerate(each_subject(cohort)[:5]):
        z, logs = np.c_[np.ones(3), own["time"]], np.log(own["y"])
        normal = stats.multivariate_normal(z @ [0.2, 0.1], z @ covariance @ z.T + 0.16 * np.eye(3))
        exact[k] = normal.logpdf(logs) - logs.sum()
    np.testing.assert_allclose(scored(idata, cohort), exact, atol=1e-3)


def test_heavy_tails_limits_a_binary_marker_and_a_frailty():
    y = [*np.exp(np.random.default_rng(1).normal(0.3, 0.7, 13)), "<0.5", ">3"]
    cohort = small_cohort(y)
    model = jm.JointModel(
        {
            "y": jm.Marker("log(y) ~ time", family=jm.StudentT(df=4)),
            "b": jm.Marker("b ~ 1", random=jm.Shared("y"), family=jm.Bernoulli()),
        },
        {"death": jm.Event("random(y)", jm.Exponential(), frailty=True)},
    )
    given = {"Intercept": 0.2, "time": 0.1, "sigma": 0.5, "loading": 0.8, "sd": 0.6}
    given |= {"random(y)": 0.7, "log_rate": -1.5}
    terms = jm.design.Design.learn(model, cohort)[0].layout.position
    values = {key: given.get(key[1].split("[")[0]) for key in terms}
    idata = model.at({key: value for key, value in values.items() if value}, cohort)
    whole, markers, errors = [], [], stats.t(4, scale=0.5)
    for subject, own in each_subject(cohort):
        u, density = 0.6 * U, 1.0
        for visit in own.itertuples():
            mean, chance = 0.2 + 0.1 * visit.time + u, special.expit(0.2 + 0.8 * u)
            density = density * (chance if visit.b else 1 - chance)
            if visit.y == "<0.5":
                density = density * errors.cdf(np.log(0.5) - mean)
            elif visit.y == ">3":
                density = density * errors.sf(np.log(3) - mean)
            else:
                density = density * errors.pdf(np.log(visit.y) - mean) / visit.y
        rate = np.exp(-1.5 + 0.7 * u + 0.6 * V)
        event = rate ** (subject.status == "death") * np.exp(-rate * subject.time)
        whole.append(np.log(expectation(density * event)))
        markers.append(np.log(expectation(density)))
    np.testing.assert_allclose(scored(idata, cohort), whole, atol=2e-3)
    np.testing.assert_allclose(
        scored(idata, cohort, "events"), np.subtract(whole, markers), atol=2e-3
    )


def test_a_hidden_event_with_fallible_exams_and_hazards_that_change_at_onset():
    exams = [*EXAMS, (3, True, "targeted")]
    found = scored(rich(), record(exams, READINGS, end=4.5))
    assert found[0] == pytest.approx(np.log(Solution(READINGS, exams, 4.5).likelihood), abs=1e-3)


def test_missing_baseline_covariates_are_integrated_out_and_known_ones_are_not_scored():
    nan = np.nan
    cohort = small_cohort(g=[0, 1, nan, nan, 1, 0], x=[0.3, nan, -0.5, nan, 1.2, 0.1])
    model = jm.JointModel(
        {"y": jm.Marker("y ~ g + x")},
        {"death": jm.Event("g + x", jm.Exponential())},
        missing={"g": jm.Covariate("1"), "x": jm.Covariate("g")},
    )
    values = {
        ("y", "Intercept"): 1.0, ("y", "g"): 0.5, ("y", "x"): 0.4, ("y", "sigma"): 0.9,
        ("random", "covariance"): 0.25, ("death", "g"): 0.6, ("death", "x"): -0.5,
        ("death", "log_rate"): -1.5, ("p(g=1)", "Intercept"): -0.4, ("p(x)", "Intercept"): 0.1,
        ("p(x)", "g"): 0.8, ("p(x)", "sigma"): 0.7,
    }  # fmt: skip
    exact = []
    for subject, own in each_subject(cohort):
        joint = covariates = 0.0
        for g in (0, 1) if np.isnan(subject.g) else (subject.g,):
            prior, x = special.expit(-0.4 * (2 * g - 1)), subject.x
            if np.isnan(x):
                x = 0.1 + 0.8 * g + 0.7 * V
            else:
                prior *= stats.norm.pdf(x, 0.1 + 0.8 * g, 0.7)
            rate = np.exp(-1.5 + 0.6 * g - 0.5 * x)
            density = rate ** (subject.status == "death") * np.exp(-rate * subject.time)
            for y in own["y"]:
                density = density * stats.norm.pdf(y, 1 + 0.5 * g + 0.4 * x + 0.5 * U, 0.9)
            joint, covariates = joint + prior * expectation(density), covariates + prior
        exact.append(np.log(joint / covariates))
    np.testing.assert_allclose(scored(model.at(values, cohort), cohort), exact, atol=2e-3)


def test_a_covariate_missing_at_visits_gives_the_conditional_normal():
    cohort = small_cohort()
    model = jm.JointModel({"y": jm.Marker("y ~ w")}, missing={"w": jm.Covariate("1")})
    values = {
        ("y", "Intercept"): 1.0, ("y", "w"): 0.5, ("y", "sigma"): 0.9, ("p(w)", "Intercept"): 0.1,
        ("p(w)", "sigma"): 0.7, ("random", "covariance"): np.diag([0.25, 0.36]),
    }  # fmt: skip
    of_w = 0.36 + 0.49 * np.eye(3)
    of_y = 0.25 * of_w + 0.25 + 0.81 * np.eye(3)
    covariance, exact = np.block([[of_y, 0.5 * of_w], [0.5 * of_w, of_w]]), np.zeros(6)
    for k, (_, own) in enumerate(each_subject(cohort)[:5]):
        both = np.r_[own["y"] - 1.05, own["w"] - 0.1]
        for sign, rows in [(1, ~np.isnan(both)), (-1, ~np.isnan(both) & (np.arange(6) > 2))]:
            normal = stats.multivariate_normal(cov=covariance[rows][:, rows])
            exact[k] += sign * normal.logpdf(both[rows])
    np.testing.assert_allclose(scored(model.at(values, cohort), cohort), exact, atol=2e-3)


def test_a_category_missing_at_visits_is_summed_over():
    cohort = small_cohort()
    b = cohort.measurements["b"].mask(cohort.measurements["w"].isna())
    cohort = cohort.with_column("measurements", "b", b)
    marker, covariate = jm.Marker("log(y) ~ b", random="0"), jm.Covariate("1", random="0")
    values = {("y", "Intercept"): 0, ("y", "b"): 1, ("y", "sigma"): 1, ("p(b=1)", "Intercept"): 0.5}
    idata = jm.JointModel({"y": marker}, missing={"b": covariate}).at(values, cohort)
    share, y = b.fillna(special.expit(0.5)), cohort.measurements["y"]
    density = share * stats.lognorm.pdf(y, 1, scale=np.e) + (1 - share) * stats.lognorm.pdf(y, 1)
    exact = np.bincount(cohort.visit_subject, np.log(density), 6)
    np.testing.assert_allclose(scored(idata, cohort), exact, atol=1e-8)


def exponential_fit(cohort, draws=2000):
    """Exact posterior draws of a constant hazard, under a flat prior on its logarithm."""
    model = jm.JointModel(events={"death": jm.Event("1", jm.Exponential())})
    design = design_of(one := model.at({("death", "log_rate"): 0.0}, cohort))
    posterior = stats.gamma((cohort.status == "death").sum(), scale=1 / cohort.exit_time.sum())
    rates = np.random.default_rng(0).permutation(posterior.ppf((np.arange(draws) + 0.5) / draws))
    vectors = np.tile(parameter_draws(one), (2, draws // 2, 1))
    vectors[:, :, design.layout.position["death", "log_rate"]] = np.log(rates).reshape(2, -1)
    return make_fit(design, vectors), rates


def survival_cohort(longest=None):
    time = np.random.default_rng(2).exponential(2, 60)
    time[0] = longest or time[0]
    subjects = {"id": range(60), "time": time, "status": ["censored", "death", "death"] * 20}
    return jm.Cohort(pd.DataFrame(subjects), unit="years")


def test_loo_waic_and_dic_have_their_closed_forms():
    cohort = survival_cohort()
    idata, rates = exponential_fit(cohort)
    died, time = cohort.status == "death", cohort.exit_time
    shape, rest = died.sum() - died, time.sum() - time
    exact = shape * np.log(rest / time.sum()) + died * np.log(shape / time.sum())
    result = jm.loo(idata, cohort, draws=None)
    np.testing.assert_allclose(result.elpd_i, exact, atol=3e-3)
    assert result.integration_error == 0

    pointwise = died * np.log(rates[:, None]) - rates[:, None] * time
    p_waic, log_rate = pointwise.var(axis=0, ddof=1).sum(), np.log(rates).mean()
    at_mean = -2 * (died * log_rate - np.exp(log_rate) * time).sum()
    mean = -2 * pointwise.sum(axis=1).mean()
    table = jm.information_criteria(idata, cohort, draws=None)
    waic = -2 * (np.log(np.exp(pointwise).mean(axis=0)).sum() - p_waic)
    np.testing.assert_allclose(table["estimate"], [-2 * result.elpd, waic, 2 * mean - at_mean])
    np.testing.assert_allclose(table["p"], [result.p, p_waic, mean - at_mean])


def test_an_influential_subject_is_named_with_the_remedy():
    cohort = survival_cohort(longest=300)
    idata, _ = exponential_fit(cohort)
    with pytest.warns(jm.ConvergenceWarning, match=r"'a': Pareto k .* \(id 0\).* refit_loo"):
        assert jm.compare({"a": idata}, cohort).loc["a", "high_k"] == 1


def scattered(model, values, cohort, seed=0):
    """Two chains of 100 draws near these values."""
    design = design_of(one := model.at(values, cohort))
    vectors = np.tile(parameter_draws(one), (2, 100, 1))
    for key in values.keys() & design.layout.position.keys():
        noise = np.random.default_rng([seed, design.layout.position[key]]).uniform(-1, 1, (2, 100))
        vectors[:, :, design.layout.position[key]] *= 1 + 0.03 * noise
    return make_fit(design, vectors)


def joint(cohort, response="log(y)", centre=0.3, spread=0.6, rate=-1.5):
    model = jm.JointModel(
        {"y": jm.Marker(f"{response} ~ 1")}, {"death": jm.Event("1", jm.Exponential())}
    )
    values = {("y", "Intercept"): centre, ("y", "sigma"): spread, ("death", "log_rate"): rate}
    return scattered(model, values | {("random", "covariance"): spread**2}, cohort)


def test_arviz_reads_the_group_and_agrees():
    cohort = small_cohort()
    fits = {"log": joint(cohort), "raw": joint(cohort, "y", 1.5, 1.5)}
    table = jm.compare(fits, cohort)
    groups = {label: jm.with_log_likelihood(fit, cohort) for label, fit in fits.items()}
    theirs = az.compare(groups, round_to="none")
    columns = ["elpd", "se", "elpd_diff", "dse", "p"]
    assert list(table.index) == list(theirs.index)
    np.testing.assert_allclose(table[columns], theirs[columns], rtol=5e-3, atol=1e-3)
    assert "log_likelihood" not in fits["log"].children


def test_rescaling_a_response_or_the_time_changes_no_score():
    cohort = small_cohort()
    fits = {
        "log": joint(cohort),
        "falling": joint(cohort, "I(-log2(y))", -0.3 / np.log(2), 0.6 / np.log(2)),
    }
    assert jm.compare(fits, cohort)["elpd_diff"].abs().max() < 0.01
    model = jm.JointModel(events={"death": jm.Event("1", jm.Exponential())})
    years = model.at({("death", "log_rate"): -1.5}, cohort)
    days = model.at({("death", "log_rate"): -1.5 - np.log(365.25)}, cohort.in_unit("days"))
    results = {"years": jm.held_out_score(years, cohort), "days": jm.held_out_score(days, cohort)}
    assert jm.compare(results)["elpd_diff"].abs().max() < 1e-9
    assert results["years"].elpd == pytest.approx(-4.5 - np.exp(-1.5) * cohort.exit_time.sum())


def test_the_integration_error_is_the_scatter_between_seeds():
    cohort = small_cohort()
    idata = joint(cohort)
    groups = [
        jm.with_log_likelihood(idata, cohort, random_seed=k)["log_likelihood"] for k in range(8)
    ]
    scatter = np.sqrt(np.var([group["outcomes"] for group in groups], axis=0, ddof=1).mean())
    stated = np.sqrt(np.mean([group["integration_error"] ** 2 for group in groups]))
    assert stated == pytest.approx(scatter, rel=0.4)


def test_thinning_keeps_the_groups_aligned_and_a_shared_file_has_no_subjects(tmp_path):
    cohort = survival_cohort()
    idata, _ = exponential_fit(cohort)
    coords = {"chain": [0, 1], "draw": np.arange(3, 1000, 4), "subject": np.arange(60)}
    idata["subject_draws"] = xr.DataArray(0.0, coords, list(coords)).to_dataset(
        name="random_effects"
    )
    thinned = jm.with_log_likelihood(idata, cohort, draws=101)
    draws = [thinned[group]["draw"].to_numpy() for group in thinned.children]
    assert len(draws) == 3
    assert all(len(own) == 51 and (own == draws[0]).all() for own in draws)
    rate = np.exp(parameter_draws(thinned)[:, :, -1])
    first = thinned["log_likelihood"]["outcomes"][:, :, 0]
    np.testing.assert_allclose(first, -rate * cohort.exit_time[0])
    jm.save(thinned, tmp_path / "all.nc")
    assert az.loo(jm.load(tmp_path / "all.nc")).elpd == pytest.approx(az.loo(thinned).elpd)
    jm.save(thinned, tmp_path / "shared.nc", subjects=False)
    assert list(jm.load(tmp_path / "shared.nc").children) == ["posterior"]


def test_a_subject_with_nothing_to_score_counts_as_zero():
    cohort = small_cohort()
    values = {("y", "Intercept"): 0.3, ("y", "sigma"): 0.6}
    idata = scattered(jm.JointModel({"y": jm.Marker("log(y) ~ 1", random="0")}), values, cohort)
    result = jm.loo(idata, cohort)
    assert result.elpd_i[5] == pytest.approx(0, abs=1e-12)
    assert np.isfinite(result.pareto_k).all()


def test_other_outcomes_are_refused():
    counts = small_cohort(np.arange(15.0) % 4)
    death = {"death": jm.Event("1", jm.Exponential())}
    values = {("y", "Intercept"): 0.3, ("random", "covariance"): 0.3, ("death", "log_rate"): -1.5}

    def fit(response, family):
        model = jm.JointModel({"y": jm.Marker(f"{response} ~ 1", family=family)}, death)
        return scattered(model, values | {("y", t): 1.0 for t in family.parameters(1.0)}, counts)

    poisson, normal = fit("y", jm.Poisson()), fit("y", jm.Gaussian())
    assert len(jm.compare({1: poisson, 2: fit("y", jm.NegativeBinomial())}, counts)) == 2
    assert (
        len(
            jm.compare(
                {1: normal, 2: fit("log1p(y)", jm.StudentT(df=jm.Prior("HalfNormal", sigma=9)))},
                counts,
            )
        )
        == 2
    )
    for pair in [
        (poisson, normal),
        (normal, fit("w", jm.Gaussian())),
        (normal, fit("sqrt(y)", jm.Gaussian())),  # At 0 it has no derivative.
        (fit("I(y > 1)", jm.Bernoulli()), fit("I(y > 2)", jm.Bernoulli())),
    ]:
        with pytest.raises(jm.ModelError, match=r'different outcomes.*part="events"'):
            jm.compare(dict(enumerate(pair)), counts)
    table = jm.compare({"counts": poisson, "normal": normal}, counts, part="events")
    assert table["elpd_diff"].abs().max() < 0.2

    limited = small_cohort(["<0.5", *counts.measurements["y"][1:]])
    results = {k: jm.held_out_score(normal, c, draws=2) for k, c in enumerate([counts, limited])}
    with pytest.raises(jm.ModelError, match="assay limits"):
        jm.compare(results)


def test_other_versions_of_an_event_are_refused():
    subjects = pd.DataFrame(
        {"id": [1, 2, 3], "time": [3, 4, 5], "status": ["onset"] * 2 + ["censored"]}
    )
    exams = pd.DataFrame({"id": [1, 1, 2, 3], "time": [2, 3, 4, 2], "positive": [1, 1, 1, 0]})
    cohort = jm.Cohort(subjects, None, exams)

    def fit(event):
        own = cohort if isinstance(event, jm.HiddenEvent) else cohort.without_exams()
        return scattered(jm.JointModel(events={"onset": event}), {("onset", "log_rate"): -1}, own)

    hidden = jm.HiddenEvent("1", jm.Exponential(), sensitivity=0.8, after_positive="stop")
    for other in [
        jm.Event("1", jm.Exponential()),
        dataclasses.replace(hidden, after_positive="continue"),
    ]:
        with pytest.raises(jm.ModelError, match=r"different outcomes.*after_positive"):
            jm.compare({"hidden": fit(hidden), "other": fit(other)}, cohort)
    fits = {0.8: fit(hidden), 0.6: fit(dataclasses.replace(hidden, sensitivity=0.6))}
    assert set(jm.compare(fits, cohort).index) == {0.6, 0.8}


def test_another_cohort_is_noticed():
    cohort = small_cohort()
    idata = joint(cohort)
    with pytest.raises(jm.DataError, match="longest follow-up is 4, and was 5"):
        jm.loo(idata, cohort.select([0, 1, 2]))
    idata["posterior"].attrs[TOTALS] = json.dumps(cohort_totals(design_of(idata), cohort))
    with pytest.raises(jm.DataError, match="readings of 'y'"):
        jm.loo(idata, cohort.with_column("measurements", "y", cohort.measurements["y"] * 2))
    with pytest.raises(jm.DataError, match="status 'death' is 6, and was 3"):
        jm.loo(idata, cohort.with_outcome(cohort.exit_time, "death"))
    idata["subject_draws"] = xr.Dataset(coords={"subject": [0, 1, 2, 3, 4, 9], "draw": [0]})
    with pytest.raises(jm.DataError, match="is in only one"):
        jm.loo(idata, cohort)


def test_bad_requests_are_refused():
    cohort = small_cohort()
    idata = joint(cohort)
    for call, message in [
        (lambda: jm.loo(idata, cohort, part="event"), "Did you mean 'events'"),
        (lambda: jm.loo(idata, cohort, draws=20), "100 or more draws"),
        (lambda: jm.loo(cohort, idata), "Expected a fit"),
        (lambda: jm.compare([idata], cohort), "dict by label"),
        (lambda: jm.compare({"a": idata}), "give the cohort"),
        (lambda: jm.cross_validate(idata, cohort), "Expected a JointModel"),
    ]:
        with pytest.raises(jm.ModelError, match=message):
            call()
    model = jm.JointModel({"y": jm.Marker("y ~ 1")})
    with pytest.raises(jm.ModelError, match="from 2 to 6"):
        jm.cross_validate(model, cohort, folds=7)
    with pytest.raises(jm.ModelError, match="no option 'drws'"):
        jm.cross_validate(model, cohort, folds=2, drws=5)
    with pytest.raises(jm.ModelError, match="not the model"):
        jm.refit_loo(jm.loo(idata, cohort), model, cohort)


def test_all_folds_are_scored_on_one_scale():
    cohort = small_cohort(np.arange(15.0) / 5)  # Only the first subject has a 0.
    idata = joint(cohort, "sqrt(y)")
    validation = jm.CrossValidation(cohort, pd.Series([0, 1] * 3), [idata, idata])
    np.testing.assert_allclose(validation.elpd().elpd_i, jm.held_out_score(idata, cohort).elpd_i)


def test_refit_loo_takes_the_model_that_the_fit_gives():
    cohort = survival_cohort()
    idata, _ = exponential_fit(cohort)
    result = jm.loo(idata, cohort)
    assert jm.refit_loo(result, jm.model_of(idata), cohort, progress=False).elpd == result.elpd
