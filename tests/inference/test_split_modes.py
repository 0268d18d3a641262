"""The density of cases that are split by mode, and which cases are. Nothing is compiled."""

import numpy as np
import pymc as pm
import pytest
from inference.shifts import cohort_of, level_model, shifted_tables
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import mcicjm as jm
from mcicjm.design import make_arrays
from mcicjm.design.copies import copy_cases
from mcicjm.fits import design_of, parameter_draws
from mcicjm.inference.graph import Posterior
from mcicjm.likelihood import Evaluator, Sites
from mcicjm.likelihood.graph import INTERPRETED
from mcicjm.likelihood.program import Program
from mcicjm.likelihood.splitting import split_modes

VALUES = {
    ("y", "Intercept"): 1.0,
    ("y", "sigma"): 0.2,
    ("e", "value(y)"): 0.3,
    ("e", "log_rate"): -2.0,
    ("random", "sd[y:Intercept]"): 1.5,
}


def split_at(arrays, parameters, noise=None):
    sites = Sites(Evaluator(arrays))
    sites.update(parameters, 10, noise)
    return split_modes(arrays, sites, parameters, noise or {})


def split_of(fit, cohort):
    design = design_of(fit)
    return split_at(make_arrays(design, design.conform(cohort)), parameter_draws(fit)[0, 0])


def test_only_subjects_whose_readings_conflict_are_split():
    cohort = cohort_of(*shifted_tables(30, moved=6))
    split = split_of(level_model().at(VALUES, cohort), cohort)
    y = cohort.measurements.y.to_numpy().reshape(30, -1)
    grid, ends = np.linspace(-6, 6, 601), cohort.exit_time[:, None]
    level = stats.t(3, grid, 0.2).logpdf(y[:, :, None]).sum(axis=1)
    level += stats.norm(1, 1.5).logpdf(grid) - ends * np.exp(0.3 * grid - 2)
    level += (ends < 6) * 0.3 * grid
    far = np.abs(grid - grid[level.argmax(axis=1), None]) > 1.2
    rival = (special.softmax(level, axis=1) * far).sum(axis=1)
    counts = np.bincount(split.source)
    assert (rival > 0.02).sum() >= 3
    assert (counts[rival > 0.02] == 2).all()
    assert (counts[rival < 1e-4] == 1).all()


def test_a_surveillance_cohort_is_not_split():
    cohort = jm.datasets.simulate_surveillance(500, random_seed=1).cohort
    assert split_of(jm.datasets.surveillance_truth(), cohort) is None


def incomplete(subjects, visits):
    """With a category and a number missing at baseline, and one of each at visits."""
    rng = np.random.default_rng(0)

    def gaps(values, every, first):
        return np.where(np.arange(len(values)) % every == first, np.nan, values)

    count = len(visits)
    return cohort_of(
        subjects.assign(
            group=gaps(np.arange(len(subjects)) // 2 % 2, 3, 0),
            age=gaps(rng.normal(size=len(subjects)), 4, 1),
        ),
        visits.assign(
            flag=gaps(rng.integers(2, size=count), 5, 2), dose=gaps(rng.normal(size=count), 7, 3)
        ),
    )


def at_a_prior_draw(model, cohort):
    """The arrays and plan, with the parameters of ``VALUES`` held and the other terms small."""
    table = model.prior_table(cohort)
    held = {key: 0.1 for key in table.index if key[0] in "ye"} | VALUES
    priors = {k: jm.Prior("Uniform", lower=v, upper=v + 0.01) for k, v in held.items()}
    model = jm.JointModel(model.markers, model.events, priors=priors, missing=model.missing)
    return model._prepare(cohort)


def test_copies_have_their_sources_likelihood():
    cohort = incomplete(*shifted_tables(12, moved=0, late=True))
    model = level_model("group + age + flag + dose", "random(y) + age", missing="model")
    arrays, _ = model._prepare(cohort)
    rng = np.random.default_rng(1)
    parameters = parameter_draws(model.sample_prior(cohort, draws=1, random_seed=1))[0, 0]
    noise = {gaps.item.name: rng.normal(size=len(gaps.source)) for gaps in arrays.gaps}
    effects = rng.normal(size=(len(arrays.design.effects), len(arrays.table)))
    source = np.arange(len(arrays.table)).repeat(rng.integers(1, 4, len(arrays.table)))

    def parts(arrays, effects):
        density = (evaluator := Evaluator(arrays)).density
        outputs = [density.of_readings(), density.of_events(), *density.of_entry()]
        return np.array(evaluator.function(outputs)(parameters, effects, noise=noise))

    expected = parts(arrays, effects)[:, source]
    assert np.isfinite(expected).all()
    assert_allclose(parts(copy_cases(arrays, source), effects[:, source]), expected, rtol=1e-10)


@pytest.mark.parametrize("gaps", [False, True], ids=["complete", "incomplete"])
@pytest.mark.parametrize("spoilt", [False, True], ids=["fitted", "spoilt"])
def test_the_split_density_has_the_same_integral(gaps, spoilt):
    """Over z, against the plain likelihood over u. Wrong sites and weights must not change it."""
    tables = shifted_tables(6, moved=3, late=True)
    cohort = incomplete(*tables) if gaps else cohort_of(*tables)
    model = level_model("group + age" if gaps else "1", missing="model")
    arrays, plan = at_a_prior_draw(model, cohort)
    plain = Posterior(arrays, plan)
    drawn = [rv for rv in plain.model.free_RVs if rv.name != "whitened"]
    *values, parameters = pm.draw([*drawn, plain.parameters], random_seed=1, mode=INTERPRETED)
    point = {rv.name: value for rv, value in zip(drawn, values, strict=True)}
    noise = {name: point[rv.name] for name, rv in plain.noise.items()}

    split = split_at(arrays, parameters, noise)
    assert len(split.copies) >= 4
    assert arrays.timeline.before_entry
    if spoilt:
        tilt = np.cos(np.arange(len(split.source)))
        sites = split.sites * (1 + 0.3 * tilt[:, None, None])
        split = split._replace(sites=sites, heights=tilt, rulers=split.rulers / 20)
    posterior = Posterior(arrays, plan, split)
    inputs = posterior.model.free_RVs
    program = Program(inputs, [posterior.model["likelihood"]])
    point["case_pick"] = np.zeros(len(posterior.model.coords["split_subject"]))

    def total(z):
        return program(*((point | {"whitened": z[None]})[rv.name] for rv in inputs))[0]

    # The subjects are independent, so the integral is a product of one for each.
    line, base = np.arange(-70, 70, 0.7), total(np.zeros(6))
    along = [[total(z * unit) - base for z in line] for unit in np.eye(6)]
    found = base + special.logsumexp(along, axis=1, b=0.7).sum()

    density = (evaluator := Evaluator(arrays)).density
    parts = evaluator.function([density.of_readings(), density.of_events(), *density.of_entry()])
    grid, ones = np.arange(-6, 6, 0.03), np.ones((1, len(arrays.table)))
    joint = np.array([sum(parts(parameters, u * ones, noise=noise)) for u in grid]).T
    joint += stats.norm(0, parameters[arrays.design.sds[0]]).logpdf(grid)
    by_case = special.logsumexp(joint, axis=1, b=0.03)
    assert_allclose(found, np.logaddexp.reduceat(by_case, arrays.case_starts[:-1]).sum(), atol=1e-5)


def test_copies_keep_the_same_quadrature():
    arrays, plan = at_a_prior_draw(level_model(), cohort := cohort_of(*shifted_tables(6, 3)))
    split = split_of(level_model().at(VALUES, cohort), cohort)
    posterior, first = Posterior(arrays, plan, split), split.copies[0]
    splits = 2 * (np.arange(len(split.source)) == first)
    posterior.use_quadrature(split.arrays.with_quadrature(splits))
    expected = 2 * (np.arange(6) == split.source[first])
    assert_array_equal(posterior.plain.timeline.splits, expected)
    assert_array_equal(posterior.arrays.timeline.splits, expected[split.source])
