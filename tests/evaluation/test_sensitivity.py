"""What is said about the sensitivity, from draws made by hand. Real fits are in the slow suite."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from results.handmade import with_draws

import mcicjm as jm
from mcicjm.design import Design
from mcicjm.evaluation.studies.identification import _exam_cuts
from mcicjm.evaluation.studies.sweeps import _with_sensitivity
from mcicjm.fits.format import make_fit
from mcicjm.plots import sweeps as plots

PRIOR = jm.Prior("Uniform", lower=0.5, upper=0.9)
COHORT = jm.Cohort(
    pd.DataFrame({"id": [1, 2], "time": 2.0, "status": ["onset", "censored"]}),
    exams=pd.DataFrame({"id": [1, 1, 2, 2], "time": [1, 2, 1, 2], "positive": [0, 1, 0, 0]}),
)


def model(sensitivity=PRIOR, **options):
    event = jm.HiddenEvent("1", jm.Exponential(), sensitivity=sensitivity)
    return jm.JointModel(events={"onset": event}, **options)


def posterior(model, low, high):
    design = Design.learn(model, COHORT)[0]
    draws = np.zeros((1, 2000, len(design.layout)))
    draws[0, :, design.layout.position["onset", "sensitivity"]] = np.linspace(low, high, 2000)
    return make_fit(design, draws)


@pytest.mark.parametrize(
    ("low", "high", "words"),
    [(0.5, 0.9, "taught little"), (0.65, 0.75, "taught much"), (0.8, 0.9, "highest tenth")],
)
def test_the_verdict_follows_the_draws(low, high, words):
    found = jm.check_sensitivity(posterior(model(), low, high))
    row = found.table.loc["sensitivity", "posterior"]
    assert row["sd_ratio"] == pytest.approx((high - low) / 0.4, rel=0.01)
    assert row["high_tail"] == pytest.approx(max(high - 0.86, 0) / (high - low), abs=0.01)
    assert words in found.verdicts["sensitivity"]
    assert len(plots.sensitivity_check(found).patches) == 2
    plt.close("all")


@pytest.mark.parametrize(
    ("low", "high", "words"),
    [
        (0.5, 0.9, "determined by the baseline"),
        (0.5, 0.6, "determined by the baseline"),
        (0.64, 0.76, "does not hang on the baseline"),
    ],
)
def test_the_verdict_after_a_flexible_baseline(monkeypatch, low, high, words):
    monkeypatch.setattr(jm.JointModel, "fit", lambda self, _: posterior(self, low, high))
    first = model(priors={("onset", "log_rate"): jm.Prior("Normal", mu=0, sigma=1)})
    found = jm.check_sensitivity(posterior(first, 0.65, 0.75), COHORT)
    assert words in found.verdicts["sensitivity"]
    assert ("onset", "log_rate[1]") in jm.summary(found.flexible).index


def test_an_entry_of_priors_is_the_prior_but_does_not_override_a_sweep():
    narrow = model(priors={("onset", "sensitivity"): jm.Prior("Uniform", lower=0.6, upper=0.7)})
    assert "taught little" in repr(jm.check_sensitivity(posterior(narrow, 0.6, 0.7)))
    swept = _with_sensitivity(narrow, "onset", PRIOR).prior_table(COHORT)
    assert swept.loc[("onset", "sensitivity"), "prior"] == str(PRIOR)


def test_the_flexible_baseline_jumps_once_at_each_scheduled_exam():
    times = np.random.default_rng(0).normal(np.repeat([1, 2, 4, 6], [400, 300, 200, 100]), 0.03)
    assert _exam_cuts(times, 0) == pytest.approx([1, 2, 4], abs=0.1)
    assert _exam_cuts(times + 2010, 2010) == pytest.approx([2011, 2012, 2014], abs=0.1)


def test_refusals():
    with pytest.raises(jm.ModelError, match="sweep_sensitivity"):
        jm.check_sensitivity(model(0.7).at({("onset", "log_rate"): 0}, COHORT))
    for message, values, options in [
        ("must be a list", 0.7, {}),
        ("given twice", [0.7, 0.70], {}),
        ("Sensitivity 75: ", [0.7, 75], {}),
        ("no option 'chain'", [0.7], {"chain": 2}),
        ("No event has the term", [0.7], {"per": {"age": 2}}),
    ]:
        with pytest.raises(jm.ModelError, match=message):
            jm.sweep_sensitivity(model(), COHORT, values, **options)


def test_a_sweep_counts_its_risks_from_its_start(monkeypatch):
    subjects, exams = (t.assign(time=t["time"] + 2010) for t in (COHORT.subjects, COHORT.exams))
    cohort = jm.Cohort(subjects.assign(entry=2010), exams=exams, entry_time="entry")

    def fit(self, cohort, **options):
        one = self.at({("onset", "log_rate"): -2.0}, cohort)
        rates = np.linspace(-2.001, -1.999, 401)
        return with_draws(one, {("onset", "log_rate"): rates})

    monkeypatch.setattr(jm.JointModel, "fit", fit)
    monkeypatch.setattr("mcicjm.evaluation.studies.sweeps.loo", lambda *given, part: None)
    monkeypatch.setattr(
        "mcicjm.evaluation.studies.sweeps.compare", lambda scores: pd.DataFrame(index=list(scores))
    )
    for start, years in [(None, 2), (2011.5, 0.5)]:
        risks = jm.sweep_sensitivity(model(), cohort, [0.8], start=start, workers=1).risks
        assert risks.index.tolist() == [("0.8", "onset", 2012)]
        assert risks["risk"].item() == pytest.approx(-np.expm1(-np.exp(-2) * years), rel=1e-4)
    with pytest.raises(jm.ModelError, match="give times=2012"):
        jm.sweep_sensitivity(model(), cohort, [0.8], times=[1, 2])
