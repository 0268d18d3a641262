import pytest

import mcicjm as jm


@pytest.mark.parametrize(
    ("formula", "group"),
    [("spared", "spared = 1"), ("arm", "arm = a"), ("C(arm, reference='b')", r"\[T.a\] = 1")],
)
def test_group_without_events_is_named(formula, group):
    subjects, _ = jm.datasets.load_pbc()
    subjects["spared"] = (subjects.status != "death") & (subjects.id % 5 == 0)
    subjects["arm"] = subjects.trt.map({0: "b", 1: "c"}).mask(subjects.spared, "a")
    cohort = jm.Cohort(subjects, censored=["censored", "transplant"])
    with pytest.warns(jm.DataWarning, match=f"{group}.* has the event 'death'"):
        jm.JointModel(events={"death": jm.Event(formula)}).prior_table(cohort)


def test_a_prior_of_ones_own_settles_it():
    subjects, _ = jm.datasets.load_pbc()
    subjects["spared"] = subjects.status == "transplant"
    priors = {("death", "spared"): jm.Prior("Normal", mu=0, sigma=1)}
    model = jm.JointModel(events={"death": jm.Event("spared + female")}, priors=priors)
    table = model.prior_table(jm.Cohort(subjects, censored=["censored", "transplant"]))
    assert table.prior["death", "spared"] == "Normal(mu=0, sigma=1)"
