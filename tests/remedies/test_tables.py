"""Advice on tables, followed to the letter, gives the cohort of the clean tables."""

import io

import numpy as np
import pandas as pd
import pytest
from remedies.following import E, M, S, add, cohort, edit, option, printed, refused, run, same

import mcicjm as jm

CODES = {"censored": 0, "transplant": 1, "death": 2}
NUMBERED = S.assign(status=S.status.replace({"onset": "transplant"}).map(CODES))
DEAD = S.status == "death"
ONE_EVENT = S.assign(status=np.where(DEAD, "death", "censored"))
TWICE = pd.concat([M, M[:3]])
LATE = S.assign(entry_time=0.5)


def read(text, **options):
    return pd.read_csv(io.StringIO(text), **options)


@pytest.mark.parametrize(
    ("words", "bad", "change", "right"),
    [
        ('pass duplicates="drop"', {"measurements": TWICE}, "duplicates=", {}),
        ('pass missing_result="skip"', {"exams": add(E, id=1, time=1)}, "missing_result=", {}),
        ("Name them, as in codes=", {"subjects": NUMBERED}, "codes=",
         {"subjects": S.replace({"onset": "transplant"})}),
        ("codes= must map", {"subjects": S.assign(status=DEAD * 1), "codes": ["death"]},
         {"codes": {0: "censored", 1: "death"}}, {"subjects": ONE_EVENT}),
        ("Add them to codes=", {"subjects": NUMBERED, "codes": {0: "censored", 2: "death"}},
         {"codes": {0: "censored", 2: "death", 1: "onset"}}, {}),
        ("Give the event that ended follow-up, or 'censored'",
         {"subjects": (gaps := S.replace({"censored": None}))},
         {"subjects": gaps.fillna({"status": "censored"})}, {}),
        ("Use 1/0…NaN for an exam with no result",
         {"exams": (words := add(E.assign(positive=np.where(E.positive, "up", "same")),
                                 id=1, time=1, positive="failed"))},
         {"exams": words.assign(positive=words.positive.map({"up": 1, "same": 0})),
          "missing_result": "skip"}, {}),
        ("Give the time, or remove the row", {"measurements": (undated := add(M, id=1, y=2))},
         {"measurements": undated.dropna(subset="time")}, {}),
        ("of the last contact for a subject with none",
         {"subjects": (timed := S.assign(time=S.time.where(S.status != "censored")))},
         {"subjects": timed.fillna({"time": S.time})}, {}),
        ("Use 0 for a subject followed from the origin",
         {"subjects": (early := edit(LATE, 0, entry_time=-1)), "entry_time": "entry_time"},
         {"subjects": early.replace({"entry_time": {-1: 0}})},
         {"subjects": edit(LATE, 0, entry_time=0), "entry_time": "entry_time"}),
        ("Correct the time or remove the row", {"subjects": (back := add(S, id=99, time=-1,
                                                                         status="censored"))},
         {"subjects": back[back.time >= 0]}, {}),
        ("remove earlier exams", {"exams": (before := add(E, id=1, time=-1, positive=False))},
         {"exams": before[before.time >= 0]}, {}),
        ("Give each row an id, or remove it", {"measurements": (total := add(M, y=M.y.sum()))},
         {"measurements": total.dropna(subset="id")}, {}),
        ("Add those subjects", {"subjects": S[1:]}, {"subjects": pd.concat([S[1:], S[:1]])}, {}),
        ("or remove their rows", {"measurements": (stray := add(M, id=99, time=0, y=1))},
         {"measurements": stray[stray.id != 99]}, {}),
        ("Keep one of them", {"measurements": (wide := pd.concat([M, M.time], axis=1))},
         {"measurements": wide.loc[:, ~wide.columns.duplicated()]}, {}),
        ("Give each column one name", {"subjects": (nested := pd.concat({"all": S}, axis=1))},
         {"subjects": nested.droplevel(0, axis=1)}, {}),
        ("Remove the padding with .rename(columns=str.strip)",
         {"subjects": (padded := S.rename(columns={"status": "status "}))},
         {"subjects": padded.rename(columns=str.strip)}, {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)  # fmt: skip
def test_a_changed_option_or_table(words, bad, change, right):
    message = refused(words, cohort, **bad)
    change = option(message, change) if isinstance(change, str) else change
    same(cohort(**bad | change), cohort(**right))


def test_repeats_that_are_kept_are_all_counted():
    message = refused('pass duplicates="keep"', cohort, S, TWICE)
    kept = cohort(S, TWICE, **option(message, 'duplicates="keep"'))
    same(np.sort(kept.measurements.y), np.sort(TWICE.y))


@pytest.mark.parametrize(("ones", "start"), [(~DEAD, '{0: "death"'), (DEAD, '{0: "censored"')])
def test_an_indicator_called_cens_is_shown_both_ways(ones, start):
    subjects = S.drop(columns="status").assign(cens=ones * 1)
    message = refused("if it does, or…if 1 is the event", cohort, subjects, status="cens")
    found = cohort(subjects, status="cens", **option(message, f"codes={start}"))
    assert list(found.status) == list(ONE_EVENT.status)


@pytest.mark.parametrize(
    ("old", "new", "name"), [("time", "futime", "exit_time"), ("status", "Status", "status")]
)
def test_naming_a_column(old, new, name):
    subjects = S.rename(columns={old: new})
    refused(f"with {name}=…Did you mean {new!r}", cohort, subjects)
    same(cohort(subjects, **{name: new}).subjects, subjects)


def test_an_entry_that_is_not_named():
    message = refused("For delayed entry, pass…another name", cohort, LATE)
    same(cohort(LATE, **option(message, "entry_time=")).entry_time, LATE.entry_time)
    same(cohort(LATE.rename(columns={"entry_time": "wait"})).entry_time, 0 * S.time)


def test_a_positive_exam_before_the_origin_takes_its_subject_with_it():
    exams = add(E, id=1, time=-1, positive=True)
    refused("If one of them found the event, leave out its subject", cohort, exams=exams)
    same(cohort(*(t[t.id != 1] for t in (S, M, exams))), cohort().select(S.id[1:]))


@pytest.mark.parametrize(
    ("words", "text", "change"),
    [
        ("pd.read_csv(..., sep=';')", M.to_csv(index=False, sep=";"), "sep="),
        ("pd.read_csv(..., sep='\\t')", M.to_csv(index=False, sep="\t"), "sep="),
        ("pd.read_csv(..., skiprows=)", "Export,,,\n" + M.to_csv(index=False), {"skiprows": 1}),
        ('pd.read_csv(..., decimal=",")', M.to_csv(index=False, decimal=","), "decimal="),
    ],
    ids=["semicolons", "tabs", "title", "commas"],
)
def test_options_of_read_csv(words, text, change):
    message = refused(words, cohort, S, read(text))
    change = option(message, change) if isinstance(change, str) else change
    same(cohort(S, read(text, **change)), cohort())


def test_ids_read_as_text_and_padded():
    padded = [t.assign(id=t.id.map("{:03}".format)) for t in (S, M, E)]
    texts = [t.to_csv(index=False) for t in padded]
    message = refused("read every table with dtype=", cohort, padded[0], read(texts[1]), None)
    as_text = option(message, "dtype=")
    same(cohort(*(read(text, **as_text) for text in texts)), cohort(*padded))
    stripped = read(M.to_csv(index=False), **as_text)
    refused("with .str.zfill", cohort, padded[0], stripped, padded[2])
    same(
        cohort(padded[0], stripped.assign(id=stripped.id.str.zfill(3)), padded[2]), cohort(*padded)
    )


def test_ids_too_long_for_floats():
    text = "id,time\n90071992547409931,1\n,\n90071992547409932,2\n"
    message = refused("Read the ids as text", jm.Cohort, read(text, dtype={"id": float}))
    found = jm.Cohort(read(text, **option(message, "dtype=")))
    assert list(found.ids) == ["90071992547409931", "90071992547409932"]


def of_three(cells):
    return cohort(S, M[:3].assign(v=cells))


@pytest.mark.parametrize(
    ("words", "cells", "mend", "right"),
    [
        ('thousands=","', ["1,200", "800", "2,000.5"],
         lambda v, _: read(v.to_csv(), thousands=",")["0"], [1200, 800, 2000.5]),
        ("pd.read_csv(..., na_values=)", ["1", "n/a", "3"],
         lambda v, _: read(v.to_csv(), na_values="n/a")["0"], [1, np.nan, 3]),
        ("Remove units", ["1 mg", "2 mg", "3 mg"], lambda v, _: v.str.rstrip(" mg"), [1, 2, 3]),
        ("Write each number plainly, as in -1.5", ["(1.5)", "2", "3"],
         lambda v, _: v.replace("(1.5)", "-1.5"), [-1.5, 2, 3]),
        ("pd.Categorical(..., ordered=True)", ["1", "2", "3+"],
         lambda v, _: pd.Categorical(v, ordered=True), ["1", "2", "3+"]),
        ("For years, that is", pd.to_timedelta([0, 1461, 2922], "D"),
         lambda v, said: run(printed(said, "column / pd"), column=v), [0, 4, 8]),
        ("a number, such as the limit. A gap", ["<0.5", "2", "3"],
         lambda v, _: v.str.lstrip("<"), [0.5, 2, 3]),
        (".str.lower() for case", ["F", "f", "m"], lambda v, _: v.str.lower(), [*"ffm"]),
        (".replace({...}) for the rest", ["f.", "f", "m"],
         lambda v, _: v.replace({"f.": "f"}), [*"ffm"]),
        ("Remove it, and any remark", ["f\nunsure", "f", "m"],
         lambda v, _: v.str.split("\n").str[0], [*"ffm"]),
        ("one number or label per cell", [[1], [2], [3]], lambda v, _: v.str[0], [1, 2, 3]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)  # fmt: skip
def test_a_covariate_is_rewritten(words, cells, mend, right):
    message = refused(words, of_three(cells).column, "measurements", "v")
    found = of_three(mend(pd.Series(cells), message)).column("measurements", "v")
    np.testing.assert_equal(found.tolist(), right)


@pytest.mark.parametrize(
    ("words", "cells", "mend"),
    [
        ('use .str.replace(",", ".")', ["<0,05", "1,5", ">1000"], '.str.replace(",", ".")'),
        ('.str.replace(",", "") for thousands', ["<0.05", "1.5", ">1,000"],
         '.str.replace(",", "")'),
        ('as "<0.05" or ">1000"', [-np.inf, 1.5, np.inf],
         '.replace({-inf: "<0.05", inf: ">1000"})'),
    ],
)  # fmt: skip
def test_a_marker_is_rewritten_with_its_limits(words, cells, mend):
    refused(words, of_three(cells).readings, "v")
    found = of_three(run(f"v{mend}", v=pd.Series(cells), inf=np.inf)).readings("v")
    assert [*found.lower, *found.upper] == [-np.inf, 1.5, 1000, 0.05, 1.5, np.inf]


def test_the_example_of_limits():
    visits = M[:2].assign(psa=[0.05, 1])
    message = refused("a dict for each marker", cohort, S, visits, limits={"psa": 0.05})
    found = cohort(S, visits, limits=run(printed(message, '{"psa"'))).readings("psa")
    assert [*found.lower, *found.upper] == [-np.inf, 1, 0.05, 1]
    visits = visits.assign(psa=[None, 1], psa_min=0.1, psa_max=0.2)
    message = refused("a pair", cohort, S, visits, limits={"psa": {"between": "psa_min"}})
    found = cohort(S, visits, limits=run(printed(message, '{"psa": {"b'))).readings("psa")
    assert [*found.lower, *found.upper] == [0.1, 1, 0.2, 1]


def test_a_column_in_two_tables():
    visits = M.assign(x=M.dose)
    refused("rename or remove one of the two", cohort(S, visits).variable, "x")
    same(cohort(S, visits.drop(columns="x")).variable("x")[1], S.x)
    same(cohort(S.rename(columns={"x": "x0"}), visits).variable("x")[1], M.dose)


def test_watches():
    gap = S.assign(watched_until_death=S.time.where(S.id > 1))
    refused("That is the end of follow-up if it was looked for throughout", cohort, gap)
    same(cohort(gap.fillna({"watched_until_death": S.time})), cohort())
    early = S.assign(watched_until=S.time - 1 * DEAD)
    message = refused("An event after it is censored. If 'death' was watched", cohort, early)
    longer = cohort(early.assign(**{run(printed(message, "'watched_until_")): S.time}))
    same(longer.watched_until("death"), S.time)
    same(longer.watched_until("other"), early.watched_until)
    censored = cohort(early.replace({"death": "censored"}))
    same(censored.watched_until("death"), early.watched_until)


def test_methods_of_a_cohort():
    whole, mask = cohort(), (S.x > 0).to_numpy()
    message = refused("select takes ids", whole.select, mask)
    chosen = run(printed(message, "select(c"), select=whole.select, cohort=whole, mask=mask)
    same(chosen, cohort(*(t[t.id.isin(S.id[mask])] for t in (S, M, E))))

    refused("Give it as Cohort(..., unit=)", cohort(unit=None).in_unit, "months")
    same(cohort(unit="years").in_unit("months").exit_time, 12 * S.time)

    late = cohort(edit(LATE, 0, entry_time=2), entry_time="entry_time")
    refused("id 1…never at risk: remove them", late.with_outcome, 1, "censored")
    same(late.select(S.id[1:]).with_outcome(1, "censored").exit_time, np.ones(len(S) - 1))

    refused("Give it in subjects", whole.describe, by="dose")
    first = S.assign(dose0=M.groupby("id").dose.first().to_numpy() > 2)
    assert cohort(first).describe(by="dose0").iloc[0].tolist() == [
        str(count) for count in (len(S), (~first.dose0).sum(), first.dose0.sum())
    ]


@pytest.mark.parametrize(
    ("words", "bad", "mended"),
    [
        ("Correct ends that are swapped", {"left": 3, "right": 2}, {"left": 2, "right": 3}),
        ("Only for a subject with no event, leave", {"left": 2, "right": 0}, {"left": 2}),
        ("the last negative exam, or 0", {"left": -1, "right": 3}, {"left": 0, "right": 3}),
        ("at least one end", {}, {"right": 3}),
    ],
)
def test_intervals(words, bad, mended):
    other = pd.DataFrame({"id": [1], "left": 1.0, "right": 4.0})
    refused(words, jm.Cohort.from_intervals, add(other, id=2, **bad), event="onset")
    found = jm.Cohort.from_intervals(add(other, id=2, **mended), event="onset").select(2)
    exams = [(time, end == "right") for end, time in mended.items() if time]
    assert list(zip(found.exam_time, found.exam_positive, strict=True)) == exams
    assert list(found.status) == ["onset" if "right" in mended else "censored"]


def test_positions_become_a_mask():
    message = refused("For positions, give", cohort().keeping, visits=[1, 5])
    mask = run(printed(message, "np.isin"), np=np, positions=[1, 5])
    same(cohort().keeping(visits=mask), cohort(S, M.iloc[[1, 5]]))
