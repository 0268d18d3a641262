"""The surveillance design against the simulator of Yang et al., whose cohorts are in reference/."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import mcicjm as jm
from mcicjm.design import make_arrays
from mcicjm.fits import design_of, parameter_draws
from mcicjm.likelihood import Evaluator

TABLES = ("subjects", "measurements", "exams")


def reference(folder, name):
    return pd.read_csv(Path(__file__).parents[1] / "reference" / folder / f"{name}.csv")


@pytest.fixture(scope="module")
def simulated():
    return jm.datasets.simulate_surveillance(4000, random_seed=1)


def test_outcome_shares_are_those_of_an_independent_simulation(simulated):
    shares = simulated.cohort.subjects.status.value_counts(normalize=True)
    # Three standard errors, and the rounding of the published shares.
    for status, share in {"censored": 0.69, "progression": 0.22, "treatment": 0.09}.items():
        assert abs(shares[status] - share) < 0.005 + 3 * np.sqrt(share * (1 - share) / 4000)


def test_tables_look_like_the_authors(simulated):
    for name, column in zip(TABLES, ["time", "log2_psa", "positive"], strict=True):
        ours, theirs = getattr(simulated.cohort, name), reference("surveillance500", name)
        assert ours.columns.tolist() == theirs.columns.tolist()
        means = [table.groupby("id")[column].mean() for table in (ours, theirs)]
        assert stats.ks_2samp(*means).pvalue > 0.01


def test_records_agree_with_the_truth(simulated):
    cohort, truth = simulated
    treated, found = cohort.status == "treatment", cohort.status == "progression"
    assert (truth.treatment[treated] == cohort.exit_time[treated]).all()
    assert (truth.treatment[~treated] > cohort.exit_time[~treated]).all()
    assert (truth.progression[found] < cohort.exit_time[found]).all()
    ill = truth.progression.to_numpy()[cohort.exam_subject] <= cohort.exam_time
    assert stats.binomtest(cohort.exam_positive.sum(), ill.sum(), 0.75).pvalue > 0.01


def test_the_truth_has_the_published_basis_and_likelihood():
    truth = jm.datasets.surveillance_truth()
    design = design_of(truth)
    cohort = jm.Cohort(*(reference("likelihood80", name) for name in TABLES))
    arrays = make_arrays(design, design.conform(cohort))
    at_five = arrays.table.at(np.array([0]), np.array([5.0]))
    basis = design.markers["psa"].predictors[0].basis_at(at_five)[1:, 0]
    np.testing.assert_allclose(basis, [0.366032, 0.461510, -0.144315], atol=1e-6)

    expected = reference("likelihood80", "expected").to_numpy()
    evaluator = Evaluator(arrays.with_quadrature(np.full(80, 2)))
    (found,) = evaluator.events(parameter_draws(truth)[0, 0], expected[:, 1:5].T.copy())
    np.testing.assert_allclose(found, expected[:, 5], atol=1e-4)


@pytest.mark.parametrize("options", [{"n": 0}, {"n": 2.5}, {"n": 10**9}, {"sensitivity": 75}])
def test_bad_options_are_refused(options):
    with pytest.raises(jm.ModelError, match=next(iter(options))):
        jm.datasets.simulate_surveillance(**options)
