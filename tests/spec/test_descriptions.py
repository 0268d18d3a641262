import copy
import dataclasses
import json
import pickle

import pytest

import mcicjm as jm
from mcicjm.errors import suggest
from mcicjm.spec import from_plain, to_plain

PSA = {"psa": jm.Marker("log(psa) ~ time")}


@pytest.fixture
def model():
    sensitivity = jm.By("kind", {"<b>": 0.6, 2: jm.Prior("Beta", alpha=8, beta=2)})
    return jm.JointModel(
        {"psa": jm.Marker("log(psa) ~ I(age<60)", "time", jm.StudentT(df=3))},
        {"progression": jm.HiddenEvent("value(psa)", sensitivity=sensitivity, distinct=True)},
        endpoints={"recurrence": jm.Threshold("psa", 0.2, dating="first", window=0.5)},
        priors={("psa", "sigma"): jm.Prior("HalfNormal", sigma=1)},
    )


def test_copies_are_equal(model):
    plain = from_plain(json.loads(json.dumps(to_plain(model))))
    for twin in (
        pickle.loads(pickle.dumps(model)),
        copy.deepcopy(model),
        dataclasses.replace(model),
        plain,
    ):
        assert (twin, hash(twin), type(twin)) == (model, hash(model), jm.JointModel)


def test_a_model_never_changes_and_replacements_are_checked(model):
    markers = dict(PSA)
    other = dataclasses.replace(model, markers=markers)
    markers.clear()
    assert other.markers == PSA != model.markers
    with pytest.raises(dataclasses.FrozenInstanceError):
        model.markers = PSA
    with pytest.raises(TypeError):
        model.markers["other"] = PSA["psa"]
    with pytest.raises(jm.ModelError, match="missing must be"):
        dataclasses.replace(model, missing="drop")


def test_printing(model):
    for part in ["I(age<60)", "Beta(alpha=8, beta=2)", "HalfNormal(sigma=1)", "window=0.5", "LKJ"]:
        assert part in repr(model)
    assert "sensitivity[&lt;b&gt;]" in model._repr_html_()
    assert "<b>" not in model._repr_html_()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: jm.JointModel(), "at least one"),
        (lambda: jm.JointModel(marker=PSA), "Did you mean 'markers'"),
        (lambda: jm.JointModel(list(PSA.values())), "a dict"),
        (lambda: jm.JointModel(PSA, {"PSA": jm.Event()}), "used twice"),
        (lambda: jm.JointModel(PSA, priors={"sigma": jm.Prior("Normal")}), "keyed like"),
        (lambda: jm.JointModel(PSA, priors={(1, 2): jm.Prior("Normal")}), "keyed like"),
        (lambda: jm.JointModel(PSA, endpoints={"bcr": 0.2}), "Thresholds"),
        (lambda: jm.JointModel({"alk.phos": PSA["psa"]}), "underscores"),
        (
            lambda: jm.JointModel(events=dict.fromkeys("ab", jm.HiddenEvent(sensitivity=1))),
            "one Hid",
        ),
        (lambda: jm.JointModel(PSA).fit(None, draw=10), "Did you mean 'draws'"),
        (lambda: jm.JointModel(PSA).fit(None, random_seed=-1), "random_seed must be"),
        (lambda: jm.Marker("time"), "psa ~ time"),
        (lambda: jm.Marker("psa ~ time", family=jm.StudentT), "a family"),
        (lambda: jm.HiddenEvent("1"), "needs a sensitivity"),
        (lambda: jm.HiddenEvent(sensitivity=75), "at most 1"),
        (lambda: jm.HiddenEvent(sensitivity=1, after_positive="cut"), '"stop" or'),
        (lambda: jm.Prior("Normal", 0, 1), "Name the parameters"),
        (lambda: jm.Threshold("psa", 0.2), "needs a dating convention"),
        (lambda: jm.Threshold("psa", "0.2", dating="first"), "finite number"),
        (lambda: jm.Threshold("psa", 0.2, dating="first", consecutive=0), "whole number"),
        (lambda: jm.Threshold("psa", 0.2, dating="first", window=0), "above 0"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(jm.ModelError, match=message):
        make()


def test_errors_survive_a_trip_between_processes():
    error, stop = pickle.loads(
        pickle.dumps([jm.DataError("a", "b"), jm.SamplingInterrupted("c", 1)])
    )
    assert (error.problems, stop.idata) == (["a", "b"], 1)


def test_a_word_of_an_option_suggests_that_option():
    assert suggest("seed", ["extend", "random_seed"]).startswith("Did you mean 'random_seed'?")
