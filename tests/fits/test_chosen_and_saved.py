import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from fits import by_age

import mcicjm as jm
from mcicjm.fits import design_of, make_fit, parameter_draws
from mcicjm.fits.format import DESIGN, FORMAT, SUBJECTS

MODEL = jm.JointModel(
    {"bili": jm.Marker("log(bili) ~ ns(time, df=2) + sex", random="time")},
    {"décès": jm.Event("I(age / 10) + value(bili)", jm.Weibull())},
)
VALUES = {
    ("bili", "Intercept"): 0.5,
    ("bili", "ns(time, df=2)"): [1.0, 2.0],
    ("bili", "sex[T.m]"): 0.1,
    ("bili", "sigma"): 0.3,
    ("décès", "I(age / 10)"): 0.4,
    ("décès", "value(bili)"): 1.2,
    ("décès", "log_rate"): -6.0,
    ("décès", "shape"): 1.1,
    ("random", "covariance"): [[1.0, 0.1], [0.1, 0.04]],
}


@pytest.fixture(scope="module")
def cohort():
    codes = {"death": "décès", "transplant": "censored"}
    return jm.Cohort(*jm.datasets.load_pbc(), codes=codes, unit="years")


@pytest.fixture
def fit(cohort):
    """Arbitrary draws, with per-subject values in two groups."""
    design, rng = design_of(MODEL.at(VALUES, cohort)), np.random.default_rng(0)
    ids = {"subject": np.array(["patient-one", "patient-two"], object)}
    values = ("chain", "draw", "subject"), np.full((2, 3, 2), 0.123456789)
    groups = {
        SUBJECTS: xr.Dataset({"random_effects": values}, ids),
        "log_likelihood": xr.Dataset({"record": values}, ids),
        "sample_stats": xr.Dataset({"diverging": (("chain", "draw"), np.eye(2, 3, dtype=bool))}),
    }
    return make_fit(design, rng.uniform(0.1, 0.5, (2, 3, len(design.layout))), groups)


def test_at_holds_the_values_and_takes_a_summary_back(cohort):
    means = jm.summary(fit := MODEL.at(VALUES, cohort))["mean"]
    assert means["bili", "ns(time, df=2)[1]"] == 2
    assert means["random"].tolist() == pytest.approx([1, 0.2, 0.5])
    np.testing.assert_array_equal(parameter_draws(MODEL.at(means, cohort)), parameter_draws(fit))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({("bili", "sigma"): None}, "finite numbers"),
        ({("bili", "sigma"): -1}, "above 0"),
        ({("décès", "shape"): 0}, "above 0"),
        ({("bili", "sgima"): 1}, "Did you mean"),
        ({"sigma": 1}, "no parameter"),
        ({("bili", "ns(time, df=2)"): [1]}, "needs 2"),
        ({("random", "covariance"): np.eye(3)}, "symmetric"),
        ({("random", "covariance"): [[1, 2], [2, 1]]}, "not those of any"),
    ],
)
def test_at_refuses(cohort, change, message):
    with pytest.raises(jm.ModelError, match=message):
        MODEL.at(VALUES | change, cohort)


def test_at_names_what_is_absent(cohort):
    with pytest.raises(jm.ModelError, match=r"No value is given for \('bili', 'Intercept'\)"):
        MODEL.at(dict(list(VALUES.items())[1:]), cohort)


def test_saving_is_exact_and_can_overwrite_its_source(fit, tmp_path):
    jm.save(fit, path := tmp_path / "my fit.nc")
    jm.save(jm.load(path), path)
    xr.testing.assert_identical(jm.load(path), fit)
    assert design_of(jm.load(path)).to_json() == design_of(fit).to_json()
    assert list(tmp_path.iterdir()) == [path]


def test_a_fit_saved_in_format_1_still_means_the_same():
    """The file holds 20 draws of a fit to surveillance500. Never regenerate it or these numbers."""
    fit = jm.load(Path(__file__).with_name("format1.nc"))
    ratio = jm.hazard_ratios(fit).loc[("progression", "change(psa, 1)"), "hazard_ratio"]
    trajectory = jm.mean_trajectory(fit, {"age_c": 1}, [2.0, 5.0])["value"]
    hazards = jm.baseline_hazard(fit, times=[3.0])["hazard"]
    expected = [8.21647395, 2.34293044, 2.61112531, 0.10050514, 0.01750580]
    assert [ratio, *trajectory, *hazards] == pytest.approx(expected, abs=1e-7)


def test_a_failed_save_leaves_the_earlier_file(fit, tmp_path):
    jm.save(fit, path := tmp_path / "fit.nc")
    before = path.read_bytes()
    fit["sample_stats"].attrs["unsaveable"] = {"a": 1}
    with pytest.raises(TypeError):
        jm.save(fit, path)
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (before, [path])


def test_a_fit_for_sharing_holds_nothing_by_subject(fit, tmp_path):
    for subjects in (True, False):
        jm.save(fit, path := tmp_path / "fit.nc", subjects=subjects)
        for trace in (b"patient-one", np.float64(0.123456789).tobytes()):
            assert (trace in path.read_bytes()) == subjects
    np.testing.assert_array_equal(parameter_draws(jm.load(path)), parameter_draws(fit))
    assert SUBJECTS in fit.children


@pytest.mark.parametrize("share", [0, 0.01, 0.5, 0.99])
def test_truncated_files(fit, tmp_path, share):
    jm.save(fit, path := tmp_path / "fit.nc")
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(jm.ModelError, match="cut short"):
        jm.load(path)


def test_foreign_files(tmp_path):
    (path := tmp_path / "fit.nc").write_text("id,time\n1,2\n")
    with pytest.raises(jm.ModelError, match="of another kind"):
        jm.load(path)
    xr.Dataset({"x": ("draw", [1.0])}).to_netcdf(path, group="posterior", engine="h5netcdf")
    with pytest.raises(jm.ModelError, match="holds no mcicjm fit"):
        jm.load(path)
    with pytest.raises(FileNotFoundError):
        jm.load(tmp_path / "absent.nc")


@pytest.mark.parametrize(
    ("attribute", "edit", "message"),
    [
        (FORMAT, lambda old: old + 1, "Upgrade"),
        (DESIGN, lambda old: old[:-9], "damaged"),
        (DESIGN, lambda old: "[]", "damaged"),
        (DESIGN, lambda old: old.replace('"Weibull"', '"Gompertz"'), "not defined here"),
        (DESIGN, lambda old: old.replace("I(age / 10)", "print('ran')"), "no such function"),
        (DESIGN, lambda old: old.replace("df=2", "df=print('ran')"), "written out"),
    ],
)
def test_edited_files(fit, tmp_path, capsys, attribute, edit, message):
    attrs = fit["posterior"].attrs
    attrs[attribute] = edit(attrs[attribute])
    fit.to_netcdf(path := tmp_path / "fit.nc", engine="h5netcdf")
    with pytest.raises(jm.ModelError, match=message):
        jm.load(path)
    assert not capsys.readouterr().out


def test_a_fit_of_format_1_with_delayed_entry_keeps_its_knots_and_assumptions(tmp_path):
    """It has a spline of age from 0, average(), shared effects and a missing covariate."""
    jm.save(jm.load(Path(__file__).with_name("format1_by_age.nc")), tmp_path / "again.nc")
    expected = json.loads(Path(__file__).with_name("format1_by_age.json").read_text())
    for name, found in by_age.answers(jm.load(tmp_path / "again.nc")).items():
        np.testing.assert_allclose(found, expected[name], rtol=1e-8, err_msg=name)


def test_the_values_of_a_fit_of_format_1_bring_its_assumptions():
    fit = jm.load(Path(__file__).with_name("format1_by_age.nc"))
    old = design_of(fit).model
    model = jm.JointModel(old.markers, old.events, missing="model")
    again = model.at(jm.summary(fit, baseline=True)["mean"], by_age.cohort())
    risks = [by_age.answers(own)["risk"] for own in (fit, again)]
    np.testing.assert_allclose(*risks, rtol=1e-10)
    with pytest.raises(jm.ModelError, match="format 1 does not know"):
        jm.cumulative_incidence(fit, start=70, times=[75])


@pytest.mark.parametrize("baseline", [jm.Weibull(), jm.PiecewiseConstant(3)])
def test_listed_values_on_learnt_knots_must_name_them(cohort, baseline):
    marker = "log(bili) ~ ns(time, df=2)" if baseline == jm.Weibull() else "log(bili) ~ time"
    model = jm.JointModel({"bili": jm.Marker(marker)}, {"décès": jm.Event("1", baseline)})
    values = dict(jm.summary(model.sample_prior(cohort, draws=1, random_seed=1))["mean"])
    with pytest.raises(jm.ModelError, match="which knots they belong to"):
        model.at(values, cohort)
    assert dict(jm.summary(model.at(values, cohort, knots=cohort))["mean"]) == values


def test_values_from_a_fit_keep_its_knots_on_another_cohort(cohort):
    model = dataclasses.replace(MODEL, events={"décès": jm.Event("center(age) + value(bili)")})
    values = {key: value for key, value in VALUES.items() if key[0] != "décès"}
    values |= {("décès", "center(age)"): 0.04, ("décès", "value(bili)"): 1.2}
    fit = model.at(values | {("décès", "log_baseline"): np.cos(np.arange(12)) - 4}, cohort)
    means, other = jm.summary(fit, baseline=True)["mean"], cohort.take(range(100, 200)).until(5)

    def risks(fit):
        return jm.predict_risk(fit, cohort.select([2]), landmark=2, times=[4, 9]).risk

    for again in (model.at(means, other), model.at(dict(means), other.in_unit("days"), knots=fit)):
        np.testing.assert_allclose(risks(again), risks(fit), rtol=1e-12)
    with pytest.raises(jm.ModelError, match="give that as knots="):
        model.at(dict(means), other)
