"""The sampler's compiled and rewritten graph computes what the interpreted one does."""

import numpy as np
import pandas as pd
import pytensor
import pytensor.tensor as pt
import pytest
from likelihood.oracles import Point, records
from numpy.testing import assert_allclose

import mcicjm as jm
from mcicjm.inference.compiled import MODE

pytestmark = pytest.mark.slow
ROWS = [
    (3.3, "death", [(0, 0), (1, 0), (1, 0), (3.3, 1)]),
    (5.0, "censored", [(1.2, 0), (4, 0)]),
    (2.0, "death", []),
    (4.2, "ill", [(4.2, 1)]),
]
VISITS = pd.DataFrame(
    {
        "id": [0, 0, 0, 1, 1, 3],
        "time": [0, 1, 2, 0, 3, 1],
        "y": ["<-500", "0.3", ">2", "0 to 1", "300 to 400", "<900"],
        "count": [0, 2, 1, 3, np.nan, 1],
        "v": [1, np.nan, 0, np.nan, 1, 0],
        "w": [0.2, 0.5, np.nan, np.nan, 1.5, 0.9],
    }
)
COHORT = records(ROWS, measurements=VISITS, x=[0.5, np.nan, 1.2, 0.1], g=["a", "b", None, "c"])
LIMITS = {
    "normal": jm.Marker("y ~ 1"),
    "fixed": jm.Marker("y ~ 1", family=jm.StudentT(200)),
    "free": jm.Marker("y ~ 1", family=jm.StudentT()),
    "grade": jm.Marker("count ~ 1", family=jm.Ordinal()),
}
EVENTS = {
    "ill": jm.HiddenEvent("x + expit(value(y))", sensitivity=1, after_positive="continue"),
    "death": jm.Event("onset(ill) + g + area(y)", jm.Weibull(), frailty=True),
}
MARKERS = {
    "y": jm.Marker("count ~ time + g", family=jm.NegativeBinomial()),
    "z": jm.Marker("count ~ v * w", jm.Shared("y"), jm.Poisson()),
}


@pytest.mark.parametrize(
    ("model", "values"),
    [
        (jm.JointModel(LIMITS), {("grade", "threshold[1|2]"): 1, ("grade", "threshold[2|3]"): 2}),
        (jm.JointModel(MARKERS, EVENTS, missing="model"), {}),
    ],
)
def test_compiled_equals_interpreted(model, values):
    point = Point(model, COHORT, values)
    evaluator, total = point.evaluator, point.density.total(None)[0]
    inputs = [evaluator.parameters, evaluator.effects, *evaluator.noise.values()]
    outputs = [total, *pt.grad(total, inputs)]
    expected = evaluator.function(outputs)(point.vector, point.effects, noise=point.noise)
    compiled = pytensor.function(inputs, outputs, mode=MODE)
    found = compiled(point.vector, point.effects, *point.noise.values())
    for a, b in zip(found, expected, strict=True):
        assert np.isfinite(a).all()
        assert_allclose(a, b, rtol=1e-8, atol=1e-10)
