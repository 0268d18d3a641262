"""The smooth marginal log-likelihood agrees with importance sampling afresh, whatever the model."""

import numpy as np
import pytest
from evaluation import local_studies as study

import mcicjm as jm
from mcicjm.design import Design
from mcicjm.fits import design_of, parameter_draws
from mcicjm.likelihood.importance import sample_subjects
from mcicjm.likelihood.surface import Surface


def illness_and_death():
    cohort = study.cohort(60, 1, hidden=True)
    status = np.where((cohort.status == "censored") & (cohort.ids % 2 == 0), "death", cohort.status)
    events = {
        "ill": jm.HiddenEvent("value(y)", jm.Weibull(), sensitivity=0.8),
        "death": jm.Event("onset(ill) + slope(y)", jm.Exponential(), frailty=True),
    }
    markers = {"y": jm.Marker("y ~ time", "time", jm.StudentT(df=3))}
    return jm.JointModel(markers, events), cohort.with_outcome(cohort.exit_time, status)


def gaps_and_late_entry():
    cohort = study.cohort(80, 2, late=True)
    for name, every in {"x": 5, "arm": 7}.items():
        values = cohort.subjects[name].mask(np.arange(len(cohort)) % every == 1)
        cohort = cohort.with_column("subjects", name, values)
    return study.model(formula="x + arm + value(y)", missing="model"), cohort


def curved_link_and_late_entry():
    return study.model(formula="value(y) + square(value(y))"), study.cohort(60, 3, late=True)


@pytest.mark.parametrize(
    "case", [illness_and_death, gaps_and_late_entry, curved_link_and_late_entry]
)
def test_values_and_gradients(case):
    model, cohort = case()
    usual = {"log_rate": -2.5, "shape": 1.1, "sigma": 0.5, "Intercept": 1.0}
    keys = [p.key for p in Design.learn(model, cohort)[0].layout.parameters]
    fit = model.at({k: usual.get(k[1], 0.4 if "sd[" in k[1] else 0.1) for k in keys}, cohort)
    design, anchor = design_of(fit), parameter_draws(fit)[0, 0]
    cohort, move = design.conform(cohort), np.zeros(len(anchor))
    for key, amount in {"log_rate": 0.2, "value(y)": 0.1}.items():
        move[design.layout.position["ill", key]] = amount
    move[design.layout.position["y", "Intercept"]] = -0.05

    def afresh(vector):
        parts = sample_subjects(design, cohort, vector[None], samples=4096)
        return sum(part.log_likelihood.sum() for part in parts)

    # One surface errs by about 0.07 here, for a move of two posterior SDs.
    surfaces = [Surface(design, cohort, anchor, seed, copies=8, sets=16) for seed in range(3)]
    found = np.mean([own(anchor + move, turn)[0] for own in surfaces for turn in range(16)])
    assert found == pytest.approx(afresh(anchor + move) - afresh(anchor), abs=0.1)
    surface = surfaces[0]
    assert surface(anchor)[0] == pytest.approx(0, abs=1e-8)
    # The selection term's own gradient is good to about five figures.
    up, down = (surface(anchor + step * move)[0] for step in (1e-5, -1e-5))
    assert surface(anchor)[1] @ move == pytest.approx((up - down) / 2e-5, abs=2e-4)
