import pytest

import mcicjm as jm


@pytest.mark.parametrize(
    ("association", "rise", "ratio"), [(2.0, 0.1, 1.2214027582), (1.5, 0.2, 1.3498588076)]
)
def test_hazard_ratio_of_a_rise_in_the_marker(association, rise, ratio):
    values = {("psa", "Intercept"): 0.1, ("psa", "sigma"): 0.02, ("death", "log_rate"): -3}
    values |= {("random", "sd[psa:Intercept]"): 0.1, ("death", "value(psa)"): association}
    model = jm.JointModel(
        {"psa": jm.Marker("bili ~ 1")}, {"death": jm.Event("value(psa)", jm.Exponential())}
    )
    fit = model.at(values, jm.Cohort(*jm.datasets.load_pbc(), censored=["censored", "transplant"]))
    table = jm.hazard_ratios(fit, per={"value(psa)": rise})
    assert table.hazard_ratio.item() == pytest.approx(ratio, abs=1e-9)
