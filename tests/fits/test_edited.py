"""Fits that have been selected from, thinned or joined, and cohorts that only look fitted."""

import dataclasses
from pathlib import Path

import arviz as az
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from fits import planted
from hardening import calls, study
from numpy.testing import assert_allclose

import mcicjm as jm
from mcicjm.fits import parameter_draws
from mcicjm.fits.fingerprints import FINGERPRINT
from mcicjm.fits.format import EFFECTS, SUBJECTS
from mcicjm.results.fitted import FittedDraws
from mcicjm.results.sampled import SampledDraws, draws_for
from mcicjm.results.subjects import JointDraws

COHORT = planted.cohort()


def curves(fit, cohort=COHORT):
    return jm.fitted_trajectories(fit, cohort, "visits", marker="y", draws=4)


def joined(fits, dim):
    return xr.concat(
        fits, dim, data_vars="minimal", coords="minimal", compat="override", join="outer"
    )


def edited(fit, group, edit):
    fit = fit.copy()
    fit[group] = edit(fit[group].to_dataset())
    return fit


def renumbered(fit, dim):
    return edited(fit, "posterior", lambda p: p.assign_coords({dim: np.arange(p.sizes[dim])}))


@pytest.mark.parametrize("dim", ["effect", "subject", "y_term", "parameter_position"])
def test_the_order_of_labels_makes_no_difference(dim):
    turned = planted.fit().isel({dim: slice(None, None, -1)})
    pd.testing.assert_frame_equal(curves(turned), curves(planted.fit()))
    for ask in (jm.summary, jm.random_effects):
        pd.testing.assert_frame_equal(ask(turned).sort_index(), ask(planted.fit()).sort_index())


@pytest.mark.parametrize("chosen", [[0], 1, [0, 0]], ids=["dropped", "scalar", "repeated"])
@pytest.mark.parametrize(("dim", "said"), [("effect", "random effects"), ("y_term", "'y_coef'")])
def test_a_missing_label_is_refused(dim, said, chosen):
    with pytest.raises(jm.ModelError, match=said):
        curves(planted.fit().isel({dim: chosen}))


@pytest.mark.parametrize("chosen", [[7, 3], 3, [3, 3]])
def test_selected_subjects_keep_their_own_effects(chosen):
    some, one = planted.fit().isel(subject=chosen), COHORT.take([3])
    pd.testing.assert_frame_equal(curves(some, one), curves(planted.fit(), one))
    assert set(jm.random_effects(some).index.unique("id")) == set(COHORT.ids[np.ravel(chosen)])
    with pytest.raises(jm.DataError, match="no subject with id"):
        curves(some)


# Each with the number of draws per subject that go with it, of the 2 x 15 in one fit.
EDITS = {
    "every fifth": (lambda a, b: a.isel(draw=slice(None, None, 5)), 6),
    "with no draw in common": (lambda a, b: a.isel(draw=slice(1, None, 5)), 6),
    "a stretch": (lambda a, b: a.sel(draw=slice(30, None)), 14),
    "one chain": (lambda a, b: a.sel(chain=1), 15),
    "one draw": (lambda a, b: a.sel(draw=8), 2),
    "backwards": (lambda a, b: a.isel(draw=slice(None, None, -1), chain=[1, 0]), 30),
    "posterior's chain, renumbered": (
        lambda a, b: renumbered(edited(a, "posterior", lambda p: p.sel(chain=[1])), "chain"),
        15,
    ),
    "posterior by az.thin": (
        lambda a, b: edited(a, "posterior", lambda p: az.thin(a, factor=7).to_dataset()),
        30,
    ),
    "more chains": (lambda a, b: joined([a, b], "chain"), 60),
    "more chains, renumbered": (lambda a, b: renumbered(joined([a, b], "chain"), "chain"), 60),
    "more draws": (lambda a, b: joined([a, b], "draw"), 60),
    "more draws, renumbered": (lambda a, b: renumbered(joined([a, b], "draw"), "draw"), 60),
    "joined and thinned": (lambda a, b: joined([a, b], "draw").isel(draw=slice(0, None, 2)), 30),
}


@pytest.mark.parametrize("name", EDITS)
def test_subjects_draws_stay_with_their_parameters(name, tmp_path):
    edit, count = EDITS[name]
    fit = edit(planted.fit(), planted.fit(1))
    jm.save(fit, tmp_path / "fit.nc")
    for own in (fit, jm.load(tmp_path / "fit.nc")):
        joint = JointDraws(own)
        effects = joint.flat(joint.variable(EFFECTS, "subject", "effect"))
        # The made-up intercepts add up to 1.1 only at one and the same draw.
        assert_allclose(joint.vectors[:, 2] + effects[:, 0, 0], np.full(count, 1.1), rtol=1e-12)
    assert len(curves(fit)) == 3 * planted.N


def test_chains_whose_subjects_were_kept_at_other_draws():
    fit = joined([planted.fit(), planted.fit_of(COHORT, seed=1, every=3)], "chain")
    assert len(JointDraws(fit).vectors) == 30 + 40
    assert jm.random_effects(fit).notna().all(axis=None)


@pytest.fixture(scope="module")
def case():
    cohort = jm.Cohort(*study.tables(), unit="years")
    return study.Case(cohort, study.made_up_fit(cohort, draws=200), study.model())


def halves(fit, dim):
    """The fit cut in two and joined again, with the labels of each half counted from 0."""
    parts = [fit.isel(draw=slice(start, start + 100)) for start in (0, 100)]
    relabel = {"draw": np.arange(100)}
    parts = [p.map_over_datasets(lambda g: g.assign_coords(relabel) if g else g) for p in parts]
    return joined(parts, dim)


ASKED = sorted({*calls.SCORING, *calls.PREDICTING, *calls.STARTING} - {"refit_loo"})
BY_SUBJECT = [name for name in ASKED if "residuals" in name or "fitted_traj" in name]
# The others read a fit only as these do.
QUICK = {"loo", "with_log_likelihood", "marker_residuals", "recalibrate", "predict_risk"}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in ASKED]
)
def test_every_function_reads_a_joined_or_thinned_fit_as_a_plain_one(name, case):
    def answer(fit):
        return calls.call(name, dataclasses.replace(case, fit=fit))

    calls.assert_same(answer(halves(case.fit, "draw")), answer(case.fit))
    chains = halves(case.fit, "chain")
    plain = chains.map_over_datasets(lambda g: g.assign_coords(chain=[0, 1]) if g else g)
    calls.assert_same(answer(chains), answer(plain))
    if name not in BY_SUBJECT:
        expected = answer(case.fit.isel(draw=slice(None, None, 2)))
        calls.assert_same(answer(az.thin(case.fit, factor=2)), expected)


def test_tables_and_files_of_what_arviz_thins(tmp_path):
    fit = planted.fit()
    thinned, expected = az.thin(fit, factor=3), fit.isel(draw=slice(None, None, 3))
    for subjects in (True, False):
        jm.save(thinned, tmp_path / "fit.nc", subjects=subjects)
        for ask in (jm.summary, jm.prior_table, jm.hazard_ratios, jm.baseline_hazard):
            pd.testing.assert_frame_equal(ask(thinned), ask(expected))
            pd.testing.assert_frame_equal(ask(jm.load(tmp_path / "fit.nc")), ask(expected))
    with pytest.raises(jm.ModelError, match=r"az\.thin"):
        jm.random_effects(thinned)


def changed(table, column, row, change):
    tables = list(planted.tables())
    tables[table].loc[row, column] = change(tables[table].loc[row, column])
    return planted.cohort(tables)


def with_a_pause():
    cohort = planted.cohort()
    first = np.flatnonzero(cohort.visit_time >= cohort.entry_time[cohort.visit_subject])[0]
    return cohort.with_column(
        "measurements", "not_at_risk", np.arange(len(cohort.visit_time)) == first
    )


HIGH = planted.tables()[1].y.nlargest(2).index.tolist()
OTHERS = {
    "a reading": lambda: changed(1, "y", HIGH[0], lambda y: 1.001 * y),
    "two readings exchanged": lambda: changed(1, "y", HIGH, lambda y: y.to_numpy()[::-1]),
    "a visit's time": lambda: changed(1, "time", 7, lambda time: time + 0.01),
    "a visit's covariate": lambda: changed(1, "dose", [3, 4], lambda x: x.to_numpy()[::-1]),
    "two covariates exchanged": lambda: changed(0, "weight", [3, 4], lambda x: x.to_numpy()[::-1]),
    "two labels exchanged": lambda: changed(0, "centre", [3, 4], lambda x: x.to_numpy()[::-1]),
    "two outcomes exchanged": lambda: changed(0, "status", [3, 5], lambda x: x.to_numpy()[::-1]),
    "two entries": lambda: changed(0, "entry", [3, 4], lambda x: x + np.array([-0.01, 0.01])),
    "two exams": lambda: changed(2, "time", [3, 4], lambda x: x + np.array([-0.01, 0.01])),
    "a time not at risk": with_a_pause,
    "two ids exchanged": lambda: planted.cohort(
        [t.replace({"MRN-77003": "MRN-77004", "MRN-77004": "MRN-77003"}) for t in planted.tables()]
    ),
}


@pytest.mark.parametrize("name", OTHERS)
def test_another_record_under_a_fitted_id_gets_its_own_effects(name):
    fit, other = planted.fit(), OTHERS[name]()
    for ask in (jm.marker_residuals, jm.event_residuals):
        with pytest.raises(jm.DataError, match=r"give fit\.drop_nodes\('subject_draws'\)"):
            ask(fit, other, draws=2)
        part = other.take(range(len(other) - 1))
        anew = ask(fit.drop_nodes(SUBJECTS), part, draws=2)
        pd.testing.assert_frame_equal(ask(fit, part, draws=2), anew)
    with pytest.raises(jm.DataError, match="record of id 'MRN"):
        curves(fit, other)
    with pytest.raises(jm.DataError, match="not the cohort that was fitted"):
        jm.loo(fit, other)


def test_the_fitted_cohort_is_known_in_another_unit_and_order():
    fit, rng = planted.fit(), np.random.default_rng(0)
    design = jm.fits.design_of(fit)
    for same in (COHORT.in_unit("days"), COHORT.take(rng.permutation(planted.N))):
        assert isinstance(draws_for(fit, design.conform(same), 2, rng), FittedDraws)
    assert isinstance(draws_for(fit.isel(effect=[0]), COHORT, 2, rng), SampledDraws)


def test_an_old_fit_tells_another_whole_cohort_by_its_totals():
    old = edited(planted.fit(), SUBJECTS, lambda group: group.drop_vars(FINGERPRINT))
    assert len(curves(old)) == 3 * planted.N
    for ask in (
        curves,
        lambda *given: jm.plots.fitted_trajectories(*given, marker="y", ax=calls.ax()),
    ):
        with pytest.raises(jm.DataError, match="not the cohort that was fitted"):
            ask(old, OTHERS["a reading"]())


@pytest.mark.parametrize("dim", ["chain", "draw"])
@pytest.mark.parametrize("differs", ["a reading", "the model"])
def test_fits_of_different_things_do_not_join(differs, dim, tmp_path):
    events = {**planted.MODEL.events}
    events["onset"] = dataclasses.replace(events["onset"], sensitivity=0.6)
    model = dataclasses.replace(planted.MODEL, events=events)
    given = (COHORT, model) if differs == "the model" else (OTHERS[differs](),)
    fit = joined([planted.fit(), planted.fit_of(*given, seed=1)], dim)
    for ask in (jm.summary, jm.random_effects, jm.model_of, lambda f: jm.save(f, tmp_path / "f")):
        with pytest.raises(jm.ModelError, match="different models, priors or cohorts"):
            ask(fit)


def test_old_fits_join_only_with_their_own_kind():
    old = jm.load(Path(__file__).with_name("format1.nc")).drop_nodes("sample_stats")
    assert parameter_draws(joined([old, old], "chain")).shape[:2] == (4, 10)
    truth = jm.datasets.surveillance_truth().isel(draw=[0] * 10)
    other = truth["posterior"].to_dataset().assign_coords(draw=old["posterior"]["draw"].values)
    with pytest.raises(jm.ModelError, match="different models"):
        jm.summary(joined([old, xr.DataTree.from_dict({"posterior": other})], "chain"))


@pytest.mark.parametrize(
    ("edit", "said"),
    [
        (lambda fit: joined([fit, fit.sel(draw=slice(30))], "chain"), "gaps in"),
        (lambda fit: fit.isel(draw=slice(0)), "No draws are left"),
        (lambda fit: fit.isel(draw=slice(30, None)), r"sel\(draw=slice"),
        (lambda fit: edited(fit, SUBJECTS, lambda _: planted.fit(1)[SUBJECTS]), "none is left"),
        (
            lambda fit: edited(fit, "posterior", lambda p: p.assign(y_sigma=p.y_sigma * 2)),
            "changed",
        ),
    ],
    ids=["unequal chains", "no draws", "past the subjects'", "another run's", "other values"],
)
def test_what_cannot_be_paired_is_refused(edit, said):
    with pytest.raises(jm.ModelError, match=said):
        curves(edit(planted.fit()))
