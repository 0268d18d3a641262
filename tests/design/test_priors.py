import numpy as np
import pymc as pm
import pytest

import mcicjm as jm
from mcicjm.design import Design, make_arrays, plan_priors
from mcicjm.inference.priors import add_parameters
from mcicjm.likelihood.graph import INTERPRETED


def prior_draws(model, cohort, count):
    arrays = make_arrays(*Design.learn(model, cohort))
    plan, design = plan_priors(arrays), arrays.design
    with pm.Model():
        vector, _ = add_parameters(plan, design)
    draws = pm.draw(vector, count, random_seed=0, mode=INTERPRETED)
    return dict(zip(design.layout.position, draws.T[2:], strict=False))


@pytest.mark.parametrize("baseline", [jm.Weibull(), jm.PiecewiseConstant(2), jm.PSpline(df=5)])
def test_each_prior_lands_on_its_own_quantity(cohort, model_of, baseline):
    """Half are replaced at a time, so that the defaults' centring would show if it leaked."""
    keys = list(
        model_of(baseline=baseline).prior_table(cohort).index.drop(("random", "correlation"))
    )
    for start in (0, 1):
        lows = {key: 1.0 + k for k, key in enumerate(keys[start::2])}
        priors = {key: jm.Prior("Uniform", lower=x, upper=x + 0.01) for key, x in lows.items()}
        model = model_of(baseline=baseline, priors=priors)
        table, draws = model.prior_table(cohort), prior_draws(model, cohort, 5)
        assert table.loc[list(priors), "prior"].tolist() == list(map(str, priors.values()))
        for key in lows.keys() & draws.keys():
            np.testing.assert_allclose(draws[key], lows[key] + 0.005, atol=0.005)


def test_defaults_are_centred_at_average_covariates(cohort, model_of):
    model = model_of("log(psa) ~ year", "1", baseline=jm.Exponential())
    draws, y = prior_draws(model, cohort, 400), np.log(cohort.measurements["psa"])
    year = cohort.subjects["year"]
    level = draws["psa", "Intercept"] + draws["psa", "year"] * year.mean()
    crude = np.log(np.sum(cohort.status == "treatment") / cohort.exit_time.sum())
    for values, mean, sd in [
        (level, y.mean(), 5 * y.std()),
        (draws["psa", "year"], 0, 5 * y.std() / year.std()),
        (draws["treatment", "log_rate"], crude, 3),
    ]:
        assert abs(values.mean() - mean) < 4 * sd / 20
        assert values.std() == pytest.approx(sd, rel=0.15)


def test_the_correlation_prior(cohort, model_of):
    model = model_of(priors={("random", "correlation"): jm.Prior("LKJ", eta=1)})
    assert model.prior_table(cohort).loc[("random", "correlation"), "prior"] == "LKJ(eta=1)"


@pytest.mark.parametrize(
    ("key", "prior", "message"),
    [
        (("psa", "sigm"), jm.Prior("HalfNormal", sigma=1), r"Valid names: .*'psa', 'sigma'"),
        (("progression", "sensitivity"), jm.Prior("Beta", alpha=1, beta=1), "is fixed"),
        (("psa", "sigma"), jm.Prior("Normal", mu=0, sigma=1), "outside its range"),
        (("psa", "age"), jm.Prior("Nrmal", mu=0, sigma=1), "Did you mean 'Normal'"),
        (("psa", "age"), jm.Prior("Normal", mu=0, sgima=10), "sgima"),
        (("psa", "age"), jm.Prior("Gamma", alpha=1), "not valid"),
        (("random", "correlation"), jm.Prior("Uniform", lower=0, upper=1), "LKJ"),
    ],
)
def test_refused_priors(cohort, model_of, key, prior, message):
    with pytest.raises(jm.ModelError, match=message):
        model_of(priors={key: prior}).prior_table(cohort)
