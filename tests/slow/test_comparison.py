"""LOO against exact refits and a known truth, and accuracy against a peer. One kind of model."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import mcicjm as jm

# Short chains suffice for a mean over draws, and each test checks what it relies on.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::mcicjm.ConvergenceWarning")]
SHORT = {"draws": 500, "chains": 2, "target_accept": 0.9}
TRUTH = {
    ("y", "Intercept"): 0.0, ("y", "time"): 0.2, ("y", "sigma"): 0.4, ("death", "x"): 0.7,
    ("random", "covariance"): [[0.8, 0.05], [0.05, 0.06]],
    ("death", "value(y)"): 0.8, ("death", "log_rate"): -2.5,
}  # fmt: skip


def model(response="log(y)", hazard="x + value(y)"):
    marker = jm.Marker(f"{response} ~ time", random="time")
    return jm.JointModel({"y": marker}, {"death": jm.Event(hazard, jm.Exponential())})


def simulate(n, seed):
    rng = np.random.default_rng(seed)
    subjects = pd.DataFrame({"id": range(n), "x": rng.normal(size=n), "z": rng.normal(size=n)})
    truth = model().at(TRUTH, jm.Cohort(subjects.assign(time=8)))
    plan = {"visits": np.arange(8), "censoring": stats.uniform(3, 5)}
    return jm.simulate(truth, subjects, **plan, random_seed=rng).cohort


def test_loo_agrees_with_exact_refits():
    cohort = simulate(30, 0)
    idata = model().fit(cohort, random_seed=1, progress=False)
    refits = jm.cross_validate(model(), cohort, folds=30, workers=1, **SHORT)
    for part in ("all", "events"):
        found, exact = jm.loo(idata, cohort, part=part, draws=None), refits.elpd(part=part)
        errors = (found.elpd_i - exact.elpd_i).to_numpy()
        good = found.pareto_k.to_numpy() <= found.good_k
        # Scoring subjects by a fit that saw them would be off by p.
        assert abs(errors[good].sum()) < 0.15 * found.p
        assert errors[good].std() < 0.1

    worst = int(found.pareto_k.argmax("subject"))
    mended = jm.refit_loo(found, model(), cohort, ids=cohort.ids[worst], workers=1, **SHORT)
    assert mended.elpd_i[worst].item() == pytest.approx(exact.elpd_i[worst].item(), abs=0.15)
    assert mended.pareto_k[worst] == 0 != found.pareto_k[worst]
    assert mended.elpd - found.elpd == pytest.approx((mended.elpd_i - found.elpd_i)[worst].item())
    assert jm.compare({"refitted": mended, "folds": exact})["elpd_diff"].min() > -1


def test_cross_validation_does_not_depend_on_the_workers():
    cohort = simulate(60, 0)
    runs = [jm.cross_validate(model(), cohort, 2, workers=k, **SHORT) for k in (1, 2)]
    pd.testing.assert_frame_equal(*(jm.accuracy(run.score_risks(2, 5)) for run in runs))


@pytest.mark.parametrize("seed", range(1, 6))
def test_loo_prefers_the_true_model(seed):
    cohort = simulate(200, seed)
    models = {
        "true": model(),
        "other covariate": model(hazard="z + value(y)"),
        "slope": model(hazard="x + slope(y)"),
        "other scale": model("I(y**0.25)"),
    }
    fits = {k: m.fit(cohort, random_seed=seed, progress=False, **SHORT) for k, m in models.items()}
    table = jm.compare(fits, cohort, draws=400)
    del fits["other scale"]
    events = jm.compare(fits, cohort, part="events", draws=400)
    assert table.index[0] == events.index[0] == "true"


def test_accuracy_on_pbc_agrees_with_jmbayes2():
    cohort = jm.Cohort(*jm.datasets.load_pbc(), censored=["censored", "transplant"])
    idata = jm.JointModel(
        {"bili": jm.Marker("log(bili) ~ time + female", random="time")},
        {"death": jm.Event("female + age_c + value(bili)")},
    ).fit(cohort, random_seed=1, progress=False, **SHORT)
    table = jm.accuracy(jm.score_risks(idata, cohort, 5, 8, weights=idata)).set_index("measure")
    # JMbayes2 0.6-5, in sample and with model-based weights.
    assert table.loc["auc", "n"] == 202
    assert table.loc["auc", "estimate"] == pytest.approx(0.853, abs=0.02)
    assert table.loc["brier", "estimate"] == pytest.approx(0.104, abs=0.01)
