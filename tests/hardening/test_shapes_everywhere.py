"""Every public function gives the same answer, whatever shape the tables came in."""

import functools

import pandas as pd
import pytest
from hardening import study
from hardening.calls import CALLS, assert_same, call, no_sampling

import mcicjm as jm

SUBJECTS, VISITS, EXAMS = study.tables()
READ = EXAMS.assign(psa=VISITS["psa"].to_numpy()[: len(EXAMS)])


def episodes():
    """Their rows add visits with no reading, and the sex is known only from the real visits."""
    cut, people = SUBJECTS["time"] * 0.6, SUBJECTS.drop(columns="sex")
    early = people.assign(start=0.0, time=cut, status="censored", ward="a")
    rows = pd.concat([early, people.assign(start=cut, ward="b")])
    visits = VISITS.merge(SUBJECTS[["id", "sex"]])
    return jm.Cohort.from_episodes(rows, visits, EXAMS, stop="time", unit="years")


def tidy():
    return jm.Cohort(SUBJECTS, VISITS, EXAMS, unit="years")


def read_at_exams():
    return jm.Cohort(SUBJECTS, None, READ, unit="years")


def copied_from_exams():
    return jm.Cohort(SUBJECTS, READ.drop(columns="positive"), EXAMS, unit="years")


TWINS = {episodes: tidy, read_at_exams: copied_from_exams}


@functools.cache
def fitted(make):
    fit = study.made_up_fit(cohort := make())
    with no_sampling():
        return fit, jm.loo(fit, cohort, samples=4)


@functools.cache
def result(name, make):
    fit, loo = fitted(TWINS.get(make, make))
    return call(name, study.Case(make(), fit, study.model(), loo=loo))


# The one call that returns the tables shows the episodes' rows. And an exam is predicted from
# that day's measurements, but not from its own columns.
DIFFERENT = {(episodes, "derive_endpoint"), (read_at_exams, "score_exams")}
CASES = [(m, n) for m in TWINS for n in CALLS if (m, n) not in DIFFERENT]


@pytest.mark.parametrize(("make", "name"), CASES)
def test_the_same_answer(make, name):
    assert_same(result(name, make), result(name, TWINS[make]))
