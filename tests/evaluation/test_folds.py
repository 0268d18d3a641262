"""Folds that no fit could score are refused before the first fit."""

from unittest import mock

import numpy as np
import pandas as pd
import pytest

import mcicjm as jm


def centres(labels="abc"):
    rng = np.random.default_rng(0)
    subjects = {"id": range(90), "time": rng.uniform(1, 5, 90), "centre": list(labels) * 30}
    return jm.Cohort(pd.DataFrame(subjects).assign(status=rng.choice(["death", "censored"], 90)))


def cross_validate(formula, cohort, folds):
    """With chosen values in place of each fit."""

    def fit(model, rest, **options):
        terms = model.prior_table(rest).index
        return model.at(dict.fromkeys(terms, -1.0), rest)

    model = jm.JointModel(events={"death": jm.Event(formula, jm.Exponential())})
    with mock.patch.object(jm.JointModel, "fit", fit):
        return jm.cross_validate(model, cohort, folds, workers=1, progress=False)


@pytest.mark.parametrize("labels", ["abc", [1, 2, 3]])
@pytest.mark.parametrize("formula", ["strata(centre)", "C(centre)"])
def test_a_term_for_the_centre_cannot_score_a_new_centre(formula, labels):
    with (
        mock.patch("mcicjm.evaluation.scores.validation.run_many", side_effect=AssertionError),
        pytest.raises(jm.DataError, match=r"without fold 0 could not score.*\(centre\)"),
    ):
        cross_validate(formula, centres(labels), "centre")


@pytest.mark.parametrize(("formula", "folds"), [("1", "centre"), ("strata(centre)", 3)])
def test_both_remedies_score_everyone(formula, folds):
    assert cross_validate(formula, centres(), folds).score_risks(0.5, 3)["id"].nunique() == 90
