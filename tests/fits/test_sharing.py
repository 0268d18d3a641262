"""A shared file is searched for every number and name that belongs to one patient."""

import dataclasses
import getpass
import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from fits import planted
from numpy.testing import assert_allclose

import mcicjm as jm
from mcicjm.design import Design
from mcicjm.fits import design_of
from mcicjm.fits.format import DESIGN
from mcicjm.spec.axes import Exposure

NUMBER = re.compile(r"\d+\.\d+(?:e-?\d+)?")


def contents(path):
    """All numbers in a file but the draws of parameters, and all its text."""
    numbers, texts = [], []
    for node in xr.load_datatree(path, engine="h5netcdf").subtree:
        texts += map(str, [*node.attrs.values(), *node.variables])
        for variable in node.variables.values():
            texts += map(str, variable.attrs.values())
            if variable.dtype.kind in "OU":
                texts += map(str, variable.values.flat)
            elif "draw" not in variable.dims:
                numbers += variable.values.ravel().tolist()
    text = "\n".join(texts)
    return np.abs([*numbers, *map(float, NUMBER.findall(text))]), text


def own_values(tables):
    """Each number of the tables, the readings' logarithms and each length of follow-up."""
    subjects, visits, _ = tables
    found = [table.select_dtypes(float).to_numpy().ravel() for table in tables]
    found += [np.log(visits[["y", "limit"]]).to_numpy().ravel(), subjects.time - subjects.entry]
    return np.abs(np.concatenate(found))


def given_away(path, tables):
    numbers, values = contents(path)[0], own_values(tables)
    assert len(numbers) > 50
    return values[np.isclose(values[:, None], numbers, rtol=1e-7, atol=0).any(axis=1)]


@pytest.mark.parametrize("seed", range(3))
def test_no_number_in_a_shared_fit_is_a_patients(seed, tmp_path):
    tables = planted.tables(seed)
    jm.save(planted.fit_of(planted.cohort(tables)), path := tmp_path / "fit.nc", subjects=False)
    assert given_away(path, tables).tolist() == []
    # Nor is an outlier's given nearly.
    design = design_of(jm.load(path))
    age = design.event_formulas["onset"].factors["ns(age, df=2)"].memory["transforms"]
    ends = [age["ns(age, df=2)"]["boundary"][1], design.clock.end, design.read_between("y")[1]]
    assert (np.subtract(ends, [103.271828, tables[0].time.max(), tables[1].time.max()]) > 0.1).all()
    assert design.clock.start < 44.123456 - 0.1


def test_the_search_finds_what_is_there(tmp_path):
    stated = {"y": jm.Marker("log(y) ~ ns(age, df=2, boundary=[20, 103.271828])", random="time")}
    fit = planted.fit_of(planted.cohort(), dataclasses.replace(planted.MODEL, markers=stated))
    jm.save(fit, path := tmp_path / "fit.nc", subjects=False)
    assert given_away(path, planted.tables()).tolist() == [103.271828]


def test_no_id_path_or_addition_is_shared(tmp_path):
    fit, ids = planted.fit(), planted.cohort().ids.to_numpy(object)
    posterior = fit["posterior"].to_dataset()
    posterior["own"] = ("chain", "draw", "patient"), np.zeros((2, 60, 3))
    posterior["age_of_first"], posterior["added"] = 103.271828, posterior["y_sigma"] + 1
    fit["posterior"] = posterior.assign_coords(patient=ids[:3]).assign_attrs(note=ids[5])
    problems = ["R-hat is high.", f"The readings of id {ids[0]!r} conflict."]
    attrs = {"problems": json.dumps(problems), "source": str(tmp_path)}
    fit["sample_stats"] = xr.Dataset({"lp": posterior["y_sigma"]}, attrs=attrs)
    fit["observed_data"] = xr.Dataset({"age": ("row", [103.271828])}, attrs={"of": ids[0]})
    fit.attrs["author"] = f"written by {getpass.getuser()}"
    jm.save(fit, path := tmp_path / "fit.nc", subjects=False)
    for trace in ("MRN", str(tmp_path), "written by", "total follow-up"):
        assert trace.encode() not in path.read_bytes()
    assert not len(given_away(path, planted.tables()))
    shared = jm.load(path)
    assert (list(shared.children), "added" in shared["posterior"]) == (
        ["posterior", "sample_stats"],
        True,
    )
    assert json.loads(shared["sample_stats"].attrs["problems"])[0] == problems[0]


def test_a_shared_fit_answers_exactly_as_the_whole_one_and_knows_its_cohort(tmp_path):
    fit, cohort = planted.fit(), planted.cohort()
    jm.save(fit, tmp_path / "fit.nc", subjects=False)
    shared, few = jm.load(tmp_path / "fit.nc"), {"draws": 2, "samples": 16}
    for ask in (
        lambda own: jm.predict_risk(own, cohort.take([3, 6]), horizons=0.5, **few),
        jm.baseline_hazard,
        jm.prior_table,
    ):
        pd.testing.assert_frame_equal(ask(shared), ask(fit), check_exact=True)
    subjects, visits, exams = planted.tables()
    visits.loc[visits.y.idxmax(), "y"] *= 1.01
    with pytest.raises(jm.DataError, match="not the cohort that was fitted"):
        jm.loo(shared, planted.cohort((subjects, visits, exams)))


@pytest.mark.filterwarnings("ignore::mcicjm.ExtrapolationWarning")
def test_a_recalibrated_fit_holds_no_value_of_either_cohort(tmp_path):
    local = planted.tables(1)
    fit = jm.recalibrate(planted.fit(), planted.cohort(local), draws=4, random_seed=1)
    jm.save(fit, path := tmp_path / "fit.nc")
    assert [*given_away(path, local), *given_away(path, planted.tables())] == []
    assert not re.search("MRN|total follow-up", contents(path)[1])
    jm.save(fit, path, subjects=False)
    assert jm.load(path).identical(fit)


RARE = {
    "site": r"level 'Alpha Clinic' of 'site'",
    'I(site == "a")': r"level 'Alpha Clinic' of 'site'",
    "strata(site)": r"level 'Alpha Clinic' of 'site'",
    "C(code)": r"level '9' of 'C\(code\)'",
    "packs": r"value of 'packs' other than",
    "I(age > 100)": r"value of 'I\(age > 100\)' other than",
}


def with_term(term, site="Alpha Clinic"):
    subjects, *others = planted.tables()
    subjects["site"], subjects["code"] = np.resize(["a", "b"], planted.N), np.arange(planted.N) % 2
    subjects["packs"] = 0.0
    subjects.loc[[2, 5], ["site", "code", "packs"]] = site, 9, 37.5
    events = {**planted.MODEL.events, "death": jm.Event(term, jm.Exponential())}
    model = dataclasses.replace(planted.MODEL, events=events)
    return planted.fit_of(planted.cohort((subjects, *others)), model, draws=2)


@pytest.mark.filterwarnings("ignore:No subject with")
@pytest.mark.parametrize("term", RARE)
def test_what_only_a_few_have_is_refused_by_name(term, tmp_path):
    fit = with_term(term)
    with pytest.raises(jm.ModelError, match=RARE[term]):
        jm.save(fit, tmp_path / "fit.nc", subjects=False)
    assert not list(tmp_path.iterdir())
    jm.save(fit, tmp_path / "fit.nc")


def test_both_ways_on_from_a_rare_level(tmp_path):
    jm.save(with_term("site", site="a"), path := tmp_path / "fit.nc", subjects=False)
    assert b"Alpha" not in path.read_bytes()
    jm.save(fit := with_term("site"), path, subjects=False, disclose=True)
    assert b"the level" not in path.read_bytes()
    pd.testing.assert_frame_equal(jm.hazard_ratios(jm.load(path)), jm.hazard_ratios(fit))
    jm.save(jm.load(path), path, subjects=False)


def test_a_rare_grade_a_rare_marker_and_a_tiny_cohort_are_noted():
    subjects, visits, _ = planted.tables()
    visits["grade"] = np.where(visits.id == visits.id[0], 7, np.arange(len(visits)) % 3)
    visits["z"] = visits.y.where(visits.index < 12)
    markers = {"grade": jm.Marker("grade ~ 1", family=jm.Ordinal()), "z": jm.Marker("z ~ 1")}
    cohort = jm.Cohort(subjects, visits, entry_time="entry")
    found = Design.learn(jm.JointModel(markers), cohort)[0].rare
    assert found == ["the level '7' of 'grade'", "a reading of 'z'"]
    assert Design.learn(jm.JointModel(markers), cohort.take(range(9)))[0].rare


def test_values_put_on_a_fits_knots_keep_what_is_rare_in_it():
    small = planted.cohort().take([0, 1, 2])
    for fit in (planted.fit(), with_term("C(code)")):
        subjects = small.with_column("subjects", "code", [0, 1, 0])
        again = jm.model_of(fit).at(jm.summary(fit, baseline=True)["mean"], subjects)
        assert design_of(again).rare == design_of(fit).rare


def test_an_old_fit_is_shared_only_knowingly(tmp_path):
    fit = jm.load(Path(__file__).with_name("format1_by_age.nc"))
    with pytest.raises(jm.ModelError, match=r"earlier release.*82\.5.*disclose=True"):
        jm.save(fit, path := tmp_path / "fit.nc", subjects=False)
    jm.save(fit, path, subjects=False, disclose=True)
    pd.testing.assert_frame_equal(jm.baseline_hazard(jm.load(path)), jm.baseline_hazard(fit))


def test_a_recalibrated_fit_with_a_rare_level_warns_when_saved(tmp_path):
    fit = with_term("site").drop_nodes("subject_draws")
    fit["recalibration"] = xr.Dataset({"hazard_ratio": fit["posterior"]["y_sigma"]})
    with pytest.warns(jm.DataWarning, match="'Alpha Clinic'.*do not send"):
        jm.save(fit, tmp_path / "fit.nc")


def learnt_times(cohort):
    design = Design.learn(planted.MODEL, cohort)[0]
    spline = design.fixed["y"].factors["ns(time, df=2)"].memory["transforms"]["ns(time, df=2)"]
    cuts, axis = design.hazards["death"].baseline.cuts, design.hazards["onset"].baseline.axis
    knots = axis.time(np.linspace(0, 1, 4))
    return np.r_[design.clock, design.read_between("y"), *spline.values(), cuts, knots]


@pytest.mark.parametrize(("shift", "factor"), [(-40, 1), (1950, 1), (0, 365.25), (7, 1 / 12)])
@pytest.mark.parametrize("seed", range(3))
def test_blurred_times_follow_any_change_of_origin_or_unit(seed, shift, factor):
    tables = planted.tables(seed)
    moved = [t.assign(**(t.filter(["time", "entry"]) + shift) * factor) for t in tables]
    expected = (learnt_times(planted.cohort(tables)) + shift) * factor
    assert_allclose(learnt_times(planted.cohort(moved)), expected, rtol=1e-9)


def test_times_that_the_study_set_stay_exact():
    subjects = pd.DataFrame({"id": range(30), "time": np.minimum(np.arange(30) / 4 + 4, 10)})
    visits = pd.DataFrame({"id": np.arange(30).repeat(5), "time": [0, 1, 2, 3, 4] * 30})
    model = jm.JointModel({"y": jm.Marker("y ~ ns(time, df=2)")})
    design = Design.learn(model, jm.Cohort(subjects, visits.assign(y=np.sin(visits.index))))[0]
    (spline,) = design.factors()[0].memory["transforms"].values()
    assert (spline, design.read_between("y")) == ({"boundary": [0, 10], "knots": [2]}, (0, 4))


def test_the_knots_of_a_baseline_are_no_events_times():
    rng = np.random.default_rng(1)
    times = np.r_[0.0, rng.normal(5, 0.1, 150), rng.uniform(0, 10, 50)]
    for by in (times, np.array([0, 0.3141, 2.7, 5, 9]), times[1:2]):
        exposure = Exposure(0.0, 11.0, np.zeros(201), times, by, by)
        spline, pieces = jm.PSpline().learn(exposure), jm.PiecewiseConstant(4).learn(exposure)
        assert by is not times or 4 < spline.focus[0] < 6
        learnt = [spline.start, *(spline.focus or ()), *pieces.cuts]
        assert not np.isclose(np.c_[learnt], by[by > 0], rtol=1e-7).any()


def test_a_summary_carries_no_more_than_a_shared_fit(tmp_path):
    jm.save(planted.fit(), tmp_path / "fit.nc", subjects=False)
    shared = jm.load(tmp_path / "fit.nc")["posterior"].attrs[DESIGN]
    assert jm.summary(planted.fit()).attrs == {DESIGN: shared}
