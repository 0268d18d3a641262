"""Sweeps and cross-validations come back from their files whole."""

import datetime
import decimal
import json
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from fits import planted
from hardening import study
from pandas.testing import assert_frame_equal

import mcicjm as jm
from mcicjm.data.additions import with_readings
from mcicjm.fits.format import FORMAT, SUBJECTS
from mcicjm.fits.plain_tables import decode, encode

pytestmark = pytest.mark.filterwarnings("ignore::mcicjm.ConvergenceWarning")


def through_json(value):
    return decode(json.loads(json.dumps(encode(value))))


@pytest.fixture(scope="module")
def sweep():
    def fit(model, cohort, **options):
        return cohort and planted.fit_of(cohort, model, draws=50)

    with mock.patch.object(jm.JointModel, "fit", fit):
        given = {"low / 60%": 0.6, "é": 0.9}
        return jm.sweep_sensitivity(
            planted.MODEL, planted.cohort().take(range(15)), given, times=[60], workers=1
        )


@pytest.fixture(scope="module")
def validation():
    cohort = jm.Cohort.from_dates(*study.dated(study.tables()), **study.DATES)

    def fit(model, cohort, **options):
        return cohort and study.made_up_fit(cohort, draws=2)

    with mock.patch.object(jm.JointModel, "fit", fit):
        return jm.cross_validate(study.model(), cohort, 2, workers=1)


@pytest.mark.parametrize("subjects", [True, False])
def test_a_sweep(sweep, subjects, tmp_path):
    jm.save(sweep, path := tmp_path / "sweep.nc", subjects=subjects)
    loaded = jm.load(path)
    for name in ("hazard_ratios", "risks", "comparison"):
        assert_frame_equal(getattr(loaded, name), getattr(sweep, name), check_exact=True)
    assert (repr(loaded), list(loaded.fits)) == (repr(sweep), list(sweep.fits))
    for label, fit in loaded.fits.items():
        assert_frame_equal(jm.summary(fit), jm.summary(sweep.fits[label]), check_exact=True)
        assert fit.identical(sweep.fits[label]) == (SUBJECTS in fit.children) == subjects
    assert (b"MRN" in path.read_bytes()) == subjects


@pytest.mark.filterwarnings("ignore::mcicjm.ExtrapolationWarning")
def test_a_cross_validation(validation, tmp_path):
    jm.save(validation, tmp_path / "folds.nc")
    loaded = jm.load(tmp_path / "folds.nc")
    pd.testing.assert_series_equal(loaded.folds, validation.folds)
    assert all(map(xr.DataTree.identical, loaded.fits, validation.fits))
    assert repr(loaded.cohort) == repr(validation.cohort)
    np.testing.assert_array_equal(loaded.cohort.origin, validation.cohort.origin)
    assert loaded.elpd(samples=16).elpd == validation.elpd(samples=16).elpd


def test_what_cannot_be_saved_says_what_to_do(validation, tmp_path):
    with pytest.raises(jm.ModelError, match="no use without its cohort"):
        jm.save(validation, tmp_path / "folds.nc", subjects=False)
    with pytest.raises(jm.ModelError, match="True or False"):
        jm.save(planted.fit(), tmp_path / "fit.nc", subjects="no")
    assert not list(tmp_path.iterdir())


def test_a_cohort_that_was_saved_in_format_2_still_opens():
    """Its fields are those of private classes, so a change to them needs a migration."""
    found = decode(json.loads((Path(__file__).parent / "format2_cohort.json").read_text()))
    expected = jm.Cohort.from_dates(*study.dated(study.tables()), **study.DATES).take([1, 2])
    for table in ("subjects", "measurements", "exams"):
        assert_frame_equal(getattr(found, table), getattr(expected, table))
    np.testing.assert_array_equal(found.origin, expected.origin)
    assert_frame_equal(found.until(1).measurements, expected.until(1).measurements)


def test_a_cohort_keeps_the_times_of_a_column_that_never_changed():
    episodes = pd.DataFrame({"id": 1, "start": [0, 1], "stop": [1, 2], "status": 0, "y": 4})
    back = with_readings(through_json(jm.Cohort.from_episodes(episodes)), "y")
    assert back.measurements[["time", "y"]].to_numpy().tolist() == [[0, 4], [1, 4]]


def test_a_cohort_keeps_its_limits_rules_and_watches():
    subjects, visits, exams = study.tables()
    subjects = subjects.assign(watched_until=subjects.time - 0.5 * (subjects.status == "censored"))
    limited = jm.Cohort(subjects, visits, exams, limits={"psa": {"lower": 2.0}}, unit="years")
    for cohort in (limited, jm.derive_endpoint(jm.Cohort(*study.tables()), study.RULE, "rise")):
        back = through_json(cohort)
        for table in ("subjects", "measurements", "exams"):
            assert_frame_equal(getattr(back, table), getattr(cohort, table), check_exact=True)
        assert (back.rules, back.notes, back.unit) == (cohort.rules, cohort.notes, cohort.unit)
        np.testing.assert_array_equal(back.readings("psa").lower, cohort.readings("psa").lower)


def test_columns_of_every_usual_kind_come_back_exactly():
    day = pd.Series(pd.to_datetime(["2020-03-29 01:30:00.123456", None]))
    frame = pd.DataFrame(
        {
            "float": [0.1 + 0.2, np.inf],
            "single": np.float32([0.1, np.nan]),
            "long": [2**62 + 1, -1],
            "nullable": pd.array([2**62 + 1, None], "Int64"),
            "yes": pd.array([True, None], "boolean"),
            "text": ["é", None],
            "mixed": pd.Series(["<0.05", 1.5], dtype=object),
            "objects": [datetime.date(2020, 1, 2), decimal.Decimal("1.10")],
            "gaps": pd.Series([None, pd.NA], dtype=object),
            "grade": pd.Categorical(["high", None], ["low", "high"], ordered=True),
            "band": pd.cut([1, 7], [0, 5, 10]),
            "day": day,
            "zoned": day.dt.tz_localize("UTC").dt.tz_convert("Europe/Amsterdam"),
            "wait": day - day[0],
            7: [[1, 2], {"a": (3,)}],
        }
    )
    for own in (frame, frame[:0], frame[[]], frame.set_index(["text", "long"])):
        assert_frame_equal(through_json(own), own, check_exact=True)
    with pytest.warns(jm.DataWarning, match="complex.*only as its text"):
        assert through_json(pd.Series([1j], dtype=object)).tolist() == ["1j"]


def rewritten(path, edit):
    tree = xr.load_datatree(path, engine="h5netcdf")
    edit(tree)
    tree.to_netcdf(path, engine="h5netcdf", encoding={"/": {"tables": {}}})


def with_tables(text):
    def edit(tree):
        tree.dataset = xr.Dataset(
            {"tables": ("byte", np.frombuffer(text, np.uint8))}, attrs=tree.attrs
        )

    return edit


@pytest.mark.parametrize(
    ("edit", "said"),
    [
        (lambda tree: tree.attrs.update({FORMAT: 99}), "Upgrade"),
        (lambda tree: tree.attrs.update(mcicjm_kind="print"), "damaged"),
        (lambda tree: tree["fit_1"].orphan(), "damaged"),
        (with_tables(b'["part", "print", ["dict"]]'), "damaged"),
        (with_tables(b'["text", "eval", "print(1)"]'), "damaged"),
        (with_tables(b"cbuiltins\nprint\n."), "damaged"),
    ],
)
def test_an_edited_file_is_refused_and_nothing_runs(validation, edit, said, tmp_path, capsys):
    jm.save(validation, path := tmp_path / "folds.nc")
    rewritten(path, edit)
    with pytest.raises(jm.ModelError, match=said):
        jm.load(path)
    assert not capsys.readouterr().out


def test_a_damaged_table_is_not_read_as_another_number(validation, tmp_path):
    jm.save(validation, path := tmp_path / "folds.nc")
    time = repr(float(validation.cohort.exit_time[0])).encode()
    assert time in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(time, b"9" + time[1:]))
    with pytest.raises(jm.ModelError, match="damaged"):
        jm.load(path)
