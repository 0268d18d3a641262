"""Saved fits and studies that are damaged, foreign, too new, or edited to hold code."""

import functools
import json
import pickle
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from hardening import study

import mcicjm as jm
from mcicjm.fits.format import DESIGN, FORMAT, PRIORS, SUBJECTS
from mcicjm.fits.totals import TOTALS

# Printing is the harmless sign that something ran.
CODE = "__import__('builtins').print('ran')"


@pytest.fixture(autouse=True)
def nothing_runs(capsys):
    yield
    assert not capsys.readouterr().out


@functools.cache
def cohort():
    return jm.Cohort(*study.tables(), unit="years")


@functools.cache
def fit():
    return study.made_up_fit(cohort(), draws=2)


def with_attribute(path, name, value, original=None):
    edited = (fit() if original is None else original).copy()
    attrs = {**edited["posterior"].attrs, name: value}
    edited["posterior"].attrs = {key: item for key, item in attrs.items() if item is not None}
    edited.to_netcdf(path / "fit.nc", engine="h5netcdf")
    return path / "fit.nc"


@pytest.mark.parametrize("part", ["posterior", SUBJECTS])
def test_a_damaged_draw_is_not_read_as_another_number(part, tmp_path):
    jm.save(fit(), path := tmp_path / "fit.nc")
    draw = next(iter(fit()[part].data_vars.values())).to_numpy().flat[0].tobytes()
    assert path.read_bytes().count(draw) == 1
    path.write_bytes(path.read_bytes().replace(draw, bytes(8)))
    with pytest.raises(jm.ModelError, match="damaged"):
        jm.load(path)


class Prints:
    def __reduce__(self):
        return print, ("ran",)


@pytest.mark.parametrize("content", [pickle.dumps(Prints()), b"CDF\x01" + bytes(28), b"{}"])
def test_files_of_other_kinds(content, tmp_path):
    (tmp_path / "fit.nc").write_bytes(content)
    with pytest.raises(jm.ModelError, match="of another kind"):
        jm.load(tmp_path / "fit.nc")


def test_a_newer_format_is_named_whatever_else_it_changed(tmp_path):
    newer = fit().copy()
    newer["posterior"].attrs = {FORMAT: 3}
    with pytest.raises(jm.ModelError, match=r"format 3.*Upgrade to mcicjm 9\.0"):
        jm.load(with_attribute(tmp_path, "mcicjm_version", "9.0", newer))


@pytest.mark.parametrize("name", [FORMAT, DESIGN, PRIORS, TOTALS])
@pytest.mark.parametrize("value", [json.dumps(CODE), np.arange(3)], ids=["code", "array"])
def test_an_attribute_that_holds_something_else(name, value, tmp_path):
    with pytest.raises(jm.ModelError, match=r"fit\.nc"):
        jm.load(with_attribute(tmp_path, name, value))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("log(psa) ~", f"{CODE} ~"),
        ("~ time", f"~ time + {CODE}"),
        ('"random": "time"', f'"random": "{CODE}"'),
        ("age + value(psa)", f"age + value({CODE})"),
        ("change(psa, 1.0)", f"change(psa, {CODE})"),
        ("sex + value", f"C(sex, Treatment({CODE})) + value"),
        ("sex + value", f"Q({CODE}) + value"),
        ("sex + value", "I([print('ran') for _ in 'a']) + value"),
        ('"Uniform"', f'"{CODE}"'),
        ('"Weibull"', f'"{CODE}"'),
        ('"lower", 0.5', f'"lower", "{CODE}"'),
        ('"refuse"', f'"{CODE}"'),
    ],
)
def test_code_in_a_stored_model(old, new, folder, tmp_path):
    stored = fit()["posterior"].attrs[DESIGN]
    assert old in stored
    with pytest.raises(jm.ModelError, match=r"fit\.nc"):
        jm.load(with_attribute(tmp_path, DESIGN, stored.replace(old, new)))
    edit(folder / "study.json", old, new)
    with pytest.raises(jm.ModelError, match=folder.name):
        jm.load_study(folder)


def test_code_in_the_formula_of_a_covariate_without_gaps():
    with pytest.raises(jm.ModelError, match="In the term"):
        replace(study.model(), missing={"age": jm.Covariate(CODE)})


def test_a_stored_prior_must_be_a_distribution(tmp_path):
    draws = study.made_up_fit(cohort())
    stored = draws["posterior"].attrs[DESIGN].replace('"Uniform"', '"sample"')
    with pytest.raises(jm.ModelError, match="is no distribution"):
        jm.check_sensitivity(jm.load(with_attribute(tmp_path, DESIGN, stored, draws)))


def test_a_label_that_looks_like_code_stays_a_label(tmp_path):
    subjects, *others = study.tables()
    labelled = jm.Cohort(subjects.replace({"sex": {"f": CODE}}), *others, unit="years")
    jm.save(study.made_up_fit(labelled, draws=2), tmp_path / "fit.nc")
    curve = jm.baseline_hazard(jm.load(tmp_path / "fit.nc"), {"sex": CODE}, [1])
    assert set(curve["sex"]) == {CODE}


@pytest.fixture(scope="module")
def study_files(tmp_path_factory):
    """The files of a study of one replicate, whose sampler gives made-up draws."""
    path, draws = tmp_path_factory.mktemp("study"), study.made_up_fit(cohort())
    draws["sample_stats"] = draws["posterior"].to_dataset()[[]].assign(diverging=0)

    def simulate(random_seed):
        return cohort().with_column("subjects", "lot", random_seed.random(study.N))

    with mock.patch("mcicjm.inference.fitting.fit", return_value=draws):
        truth, models = draws.isel(draw=[0]), {"only": study.model()}
        jm.simulation_study(simulate, truth, models, 1, folder=path, workers=1, max_r_hat=None)
    return {file.name: file.read_text() for file in path.iterdir()}


@pytest.fixture
def folder(study_files, tmp_path):
    (path := tmp_path / "my_study").mkdir()
    for name, text in study_files.items():
        (path / name).write_text(text)
    return path


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


RECORD = "fit-00000-0.json"


def test_the_untouched_study_loads(folder):
    assert len(jm.load_study(folder, max_r_hat=None).summary()) > 10


@pytest.mark.parametrize("name", ["study.json", RECORD])
@pytest.mark.parametrize(
    "spoil",
    [
        lambda whole: whole[:0],
        lambda whole: whole[: len(whole) // 2],
        lambda whole: pickle.dumps(Prints()),
        lambda whole: b"[" * 100_000,
        lambda whole: b"[1]",
        lambda whole: b'{"mcicjm_version": "1", "fit": []}',
        lambda whole: CODE.encode(),
    ],
    ids=["empty", "half", "pickle", "nested", "list", "lacking", "code"],
)
def test_a_spoilt_file_of_a_study(folder, name, spoil):
    (folder / name).write_bytes(spoil((folder / name).read_bytes()))
    with pytest.raises(jm.ModelError, match=RECORD if name == RECORD else "damaged|holds no"):
        jm.load_study(folder)


def test_text_in_place_of_a_studys_numbers(folder):
    edit(folder / RECORD, '"Intercept", ', f'"Intercept", "{CODE}", ')
    with pytest.raises(jm.ModelError, match=f"{RECORD}.*damaged"):
        jm.load_study(folder)


def test_a_fit_from_a_study_of_more_models(folder):
    (folder / "fit-00000-1.json").write_text((folder / RECORD).read_text())
    with pytest.raises(jm.ModelError, match=r"fit-00000-1\.json"):
        jm.load_study(folder)


def test_a_study_of_a_newer_format(folder):
    edit(folder / "study.json", '"format": 1', '"format": 2')
    with pytest.raises(jm.ModelError, match=r"format 2.*Upgrade"):
        jm.load_study(folder)


def test_a_fit_is_no_study_and_a_study_no_fit(folder, tmp_path):
    jm.save(fit(), tmp_path / "fit.nc")
    for path in (tmp_path / "fit.nc", tmp_path, tmp_path / "absent"):
        with pytest.raises(jm.ModelError, match="holds no simulation study"):
            jm.load_study(path)
    with pytest.raises(jm.ModelError, match="of another kind"):
        jm.load(folder / "study.json")
