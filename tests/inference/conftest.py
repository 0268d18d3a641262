import warnings

import pytest

import mcicjm as jm

LINKS = "log_psad + value(psa)"


@pytest.fixture(scope="session")
def model():
    return jm.JointModel(
        markers={"psa": jm.Marker("log2_psa ~ time + age_c", "time", jm.StudentT(df=3))},
        events={
            "progression": jm.HiddenEvent(
                LINKS, sensitivity=jm.Prior("Uniform", lower=0.5, upper=0.9)
            ),
            "treatment": jm.Event(LINKS),
        },
    )


@pytest.fixture(scope="session")
def cohort():
    return jm.datasets.simulate_surveillance(80, random_seed=3).cohort


@pytest.fixture(scope="session")
def fit(model, cohort):
    return model.fit(cohort, random_seed=1, progress=False)


@pytest.fixture(scope="session")
def quick():
    """Fits too short to converge."""

    def run(model, cohort, **options):
        options = {"draws": 20, "tune": 40, "chains": 2, "progress": False, **options}
        with warnings.catch_warnings(action="ignore", category=jm.ConvergenceWarning):
            return model.fit(cohort, **{"random_seed": 1, "target_accept": 0.9, **options})

    return run
