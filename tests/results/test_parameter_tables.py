import json

import numpy as np
import pytest
from results import handmade

import mcicjm as jm
from mcicjm.fits.format import PRIORS
from mcicjm.results.draws import pick_draws

DRAWS = np.random.default_rng(0).normal(0.4, 0.1, 2000)


@pytest.fixture(scope="module")
def fit():
    return handmade.with_draws(handmade.linear_fit(), {("death", "value(y)"): DRAWS}, chains=4)


def test_summary_gives_back_chosen_values():
    table = jm.summary(handmade.linear_fit())
    for key, value in list(handmade.VALUES.items())[:-1]:
        assert table.loc[key, "mean"] == table.loc[key, "upper"] == value
    assert table.loc["random", "mean"].tolist() == pytest.approx([1, 0.5, 0.2])
    assert table.index.unique("submodel").tolist() == ["y", "death", "random"]


def test_summary_of_draws(fit):
    import arviz as az

    row = jm.summary(fit, prob=0.8).loc["death", "value(y)"]
    expected = [DRAWS.mean(), DRAWS.std(ddof=1), *np.quantile(DRAWS, [0.1, 0.9])]
    assert row[["mean", "sd", "lower", "upper"]].tolist() == pytest.approx(expected)
    assert row["ess_bulk"] == pytest.approx(float(az.ess(DRAWS.reshape(4, -1))))
    assert row["r_hat"] == pytest.approx(float(az.rhat(DRAWS.reshape(4, -1))))


def test_spline_weights_are_listed_on_request_and_make_the_same_fit():
    model = jm.JointModel(events={"death": jm.Event("age", jm.PSpline(df=4))})
    values = {("death", "age"): 0.1, ("death", "log_baseline"): [1, 2, 3, 4]}
    fit = model.at(values, handmade.cohort())
    assert len(jm.summary(fit)) == 1
    again = model.at(jm.summary(fit, baseline=True)["mean"], handmade.cohort())
    assert again["posterior"].equals(fit["posterior"])


@pytest.mark.parametrize("amount", [2.0, -0.5])
def test_hazard_ratio_per_an_amount(fit, amount):
    table = jm.hazard_ratios(fit, per={"value(y)": amount})
    expected = [*np.exp(np.quantile(amount * DRAWS, [0.5, 0.025, 0.975])), amount]
    assert table.loc["death", "value(y)"].tolist() == pytest.approx(expected)
    assert table.loc[("death", "arm[T.old]"), "hazard_ratio"] == pytest.approx(np.exp(-0.7))


def test_a_model_with_no_terms_has_no_ratios():
    model = jm.JointModel(events={"death": jm.Event("1", jm.Exponential())})
    assert jm.hazard_ratios(model.at({("death", "log_rate"): 0}, handmade.cohort())).empty


def test_prior_table_reads_what_the_fit_stored():
    fit = handmade.linear_fit()
    fit["posterior"].attrs[PRIORS] = json.dumps([["y", "sigma", "HalfNormal(sigma=1)", ""]])
    assert jm.prior_table(fit).loc[("y", "sigma"), "prior"] == "HalfNormal(sigma=1)"


def test_picked_draws_are_distinct_and_spread_over_the_chains(fit):
    column = np.ptp(pick_draws(fit, None), axis=0).argmax()
    assert pick_draws(fit, 4)[:, column].tolist() == DRAWS[250::500].tolist()
    assert len(np.unique(pick_draws(fit, 1999)[:, column])) == 1999
    assert len(pick_draws(fit, 10**9)) == 2000


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: jm.hazard_ratios(fit, per={"value(x)": 2}), r"Did you mean 'value\(y\)'"),
        (lambda fit: jm.hazard_ratios(fit, per={"value(y)": np.nan}), "finite number"),
        (lambda fit: jm.summary(fit, prob=95), "between 0 and 1"),
        (lambda fit: jm.summary(handmade.cohort()), "Expected a fit"),
        (lambda fit: pick_draws(fit, 0), "draws must be"),
    ],
)
def test_refusals(fit, call, message):
    with pytest.raises(jm.ModelError, match=message):
        call(fit)


def test_per_scales_the_interactions_of_a_term():
    model = jm.JointModel(events={"death": jm.Event("age * arm", jm.Exponential())})
    terms = {"age": 0.02, "arm[T.old]": 0.5, "age:arm[T.old]": 0.01, "log_rate": -3}
    fit = model.at({("death", term): value for term, value in terms.items()}, handmade.cohort())
    ratios = jm.hazard_ratios(fit, per={"age": 10}).loc["death", "hazard_ratio"]
    # Ten years in the old arm multiply the hazard by the product of two rows.
    assert ratios["age"] * ratios["age:arm[T.old]"] == pytest.approx(np.exp(0.3))
    assert ratios["arm[T.old]"] == pytest.approx(np.exp(0.5))
    own = jm.hazard_ratios(fit, per={"age": 10, "age:arm[T.old]": 1})
    assert own.loc[("death", "age:arm[T.old]"), "per"] == 1
