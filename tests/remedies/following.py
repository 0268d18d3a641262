"""A small clean study, and the means to follow a refusal's advice and judge where it leads."""

import ast
import contextlib
import re

import numpy as np
import pandas as pd
import pytest

import mcicjm as jm
from mcicjm.fits import design_of, make_fit, parameter_draws


def _tables(n=36):
    rng = np.random.default_rng(5)
    end, who = rng.integers(40, 160, n) / 16, np.repeat(np.arange(n), 4)
    status = np.resize(["censored", "onset", "death"], n)
    subjects = {"id": np.arange(n) + 1, "time": end, "status": status}
    subjects |= {"x": rng.normal(size=n).round(2), "w": rng.uniform(1, 2, n).round(2)}
    subjects |= {"sex": np.resize(["f", "m"], n), "centre": np.resize([*"aabbc"], n)}
    level = rng.normal(1, 0.5, n)[who] + rng.normal(0, 0.2, 4 * n)
    visits = {"id": who + 1, "time": end[who] * np.tile(np.arange(4), n) / 4}
    visits |= {"y": np.exp(level).round(3), "dose": rng.uniform(1, 3, 4 * n).round(2)}
    exams = {"id": np.tile(subjects["id"], 2), "time": np.r_[end / 2, end]}
    exams["positive"] = np.r_[np.zeros(n, bool), status == "onset"]
    return map(pd.DataFrame, (subjects, visits, exams))


S, M, E = _tables()
FLAT = jm.Exponential()


def cohort(subjects=S, measurements=M, exams=E, **options):
    return jm.Cohort(subjects, measurements, exams, **{"unit": "years"} | options)


def model(marker="log(y) ~ time", death="x + value(y)", random="1", exam=(), **options):
    onset = jm.HiddenEvent("value(y)", FLAT, **{"sensitivity": 0.8} | dict(exam))
    death = jm.Event(death, FLAT) if isinstance(death, str) else death
    marker = jm.Marker(marker, random=random) if isinstance(marker, str) else marker
    return jm.JointModel({"y": marker}, {"onset": onset, "death": death}, **options)


def edit(table, row, **cells):
    """A copy of the table with new cells in one row."""
    table = table.astype({name: object for name in cells if name in table})
    for name, cell in cells.items():
        table.at[row, name] = cell
    return table.infer_objects()


def add(table, **cells):
    """The table with one more row."""
    return pd.concat([table, pd.DataFrame([cells])], ignore_index=True)


def fit(model, cohort):
    """A fit of one draw, after every check of ``fit``. It averages draws of the priors."""
    draws = model.sample_prior(cohort, draws=100, random_seed=1)
    return make_fit(design_of(draws), parameter_draws(draws).mean(axis=1, keepdims=True))


def scores(idata, cohort, **options):
    """Each subject's log-likelihood."""
    return jm.held_out_score(idata, cohort, **options).elpd_i.to_numpy()


def likelihood(model, cohort):
    """The same for two analyses only if their priors and likelihoods both are."""
    return scores(fit(model, cohort), cohort)


def refused(words, call, *args, **options):
    """The message that refuses a call. It holds the words, in which ``…`` skips any text."""
    pattern = ".*".join(map(re.escape, words.split("…")))
    with pytest.raises((jm.DataError, jm.ModelError), match=pattern) as caught:
        call(*args, **options)
    return str(caught.value)


def printed(message, start):
    """The shortest whole piece of code in a message that begins with ``start``."""
    text = message[message.index(start) :] + " "
    for stop in re.compile(r"[ ,;)]|\. ").finditer(text, len(start)):
        with contextlib.suppress(SyntaxError):
            ast.parse(f"f({text[: stop.start()].lstrip('.')})")
            return text[: stop.start()]
    raise AssertionError(f"No code begins with {start!r} in {message!r}")


def run(code, **names):
    return eval(code, {"pd": pd, **vars(jm), **names})


def option(message, start):
    """An option that a message prints, as keyword arguments."""
    return run(f"dict({printed(message, start)})")


def same(found, right):
    """Assert that two cohorts, tables or arrays of finite numbers are equal."""
    if isinstance(right, jm.Cohort):
        for name in ("subjects", "measurements", "exams"):
            same(getattr(found, name), getattr(right, name))
    elif isinstance(right, pd.DataFrame):
        pd.testing.assert_frame_equal(found, right, check_like=True, check_dtype=False, rtol=1e-9)
    elif right is None:
        assert found is None
    else:
        assert np.size(right)
        assert np.isfinite(right).all()
        np.testing.assert_allclose(found, right, rtol=1e-7)
