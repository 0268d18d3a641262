"""The quadrature rules, their refinement, and the natural spline basis."""

import numpy as np
import pandas as pd
import pytest
from likelihood.oracles import Point, integral, records
from numpy.testing import assert_allclose

import mcicjm as jm
from mcicjm.design.quadrature import Segments, rule
from mcicjm.design.splines import natural_spline
from mcicjm.likelihood.evaluator import refine


@pytest.mark.parametrize(("order", "degree"), [(7, 11), (15, 23)])
def test_rules_are_exact_to_their_degree(order, degree):
    nodes, weights, reach = rule(order)
    errors = [weights @ nodes**k - 1 / (k + 1) for k in range(degree + 1)]
    assert_allclose(errors, 0, atol=1e-15)
    for k in range(order):
        assert_allclose((weights * nodes**k) @ reach, nodes ** (k + 1) / (k + 1), atol=1e-15)


def test_refinement_follows_a_hard_hazard_only_where_needed():
    model = jm.JointModel(events={"death": jm.Event("sin(9 * time)", jm.Exponential())})
    values = {("death", "log_rate"): -2, ("death", "sin(9 * time)"): 3}
    point = Point(model, records([(8, "censored", []), (0.05, "censored", [])]), values)
    expected = [-integral(lambda t: np.exp(3 * np.sin(9 * t) - 2), 0, end) for end in (8, 0.05)]
    assert abs(point.events() - expected).max() > 0.01
    finer = refine(point.arrays, [(point.vector, point.effects, {})])
    assert finer.timeline.splits[0] > finer.timeline.splits[1] == 0
    found = type(point.evaluator)(finer).events(point.vector, point.effects)[0]
    assert_allclose(found, expected, rtol=0, atol=5e-5)


def test_panels_that_would_not_fit_in_memory_are_refused():
    point = Point(jm.JointModel(events={"death": jm.Event("time")}), records([(8, "death", [])]))
    with pytest.raises(jm.ModelError, match=r"would need about [\d,]+ GB"):
        point.evaluator.hazards(Segments(np.array([0]), np.array([0.0]), np.array([1e30])))


# The expected columns are those of splines::ns in R.
def test_natural_spline_has_the_columns_of_r():
    expected = [
        [0.249209358602126702, -0.54030264301973685, 0.29109328441761018],
        [0, 0, 0],
        [-0.159057631473669914, 0.35964968092819399, -0.19376475057759293],
        [0.052052496438888374, 0.61514890200672256, -0.32026356409770479],
        [0.366031939601380363, 0.46150960049546691, -0.14431476986468136],
        [-0.165333946384663116, 0.35845511064910152, 0.80687883573556163],
        [-0.391519900845611057, 0.36984986906023243, 1.02167003178537863],
    ]
    found = natural_spline(np.array([-1, 0, 0.7, 2.96, 5, 12.48, 14]), [1.36, 2.96], [0, 12.48])
    assert_allclose(found, expected, atol=1e-14)


def test_default_knots_are_those_of_r_between_zero_and_the_longest_follow_up():
    expected = [
        [0.013425018518397126, -0.129959686926436141, 0.33157938813941185, -0.201619701212975733],
        [0.690638327217492742, 0.140038162880026767, 0.13891633514905199, -0.083443004033518842],
        [0.002155022630431398, 0.071875200674755543, 0.36765747016751210, 0.558312306527300906],
    ]
    visits = pd.DataFrame({"id": 0, "time": [0, 0.4, 0.9, 1.5, 2.2, 3.1, 4.0, 5.5], "y": 1.0})
    model = jm.JointModel({"y": jm.Marker("y ~ ns(time, df=4)")})
    point = Point(model, records([(6, "censored", [])], measurements=visits))
    assert_allclose(point.arrays.rows[0].basis[1:, [1, 4, 7]].T, expected, atol=1e-14)
