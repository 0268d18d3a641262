"""No figure names a subject unless it is asked to."""

import pytest
from hardening import calls, study
from matplotlib.text import Text

import mcicjm as jm

DRAWN = {name: call for name, call in calls.CALLS.items() if name.startswith("plots.")}
DRAWN["plots.frontier"] = lambda case: jm.plots.frontier(
    jm.exam_frontier(case.fit, case.one(), 2, threshold=[0.1, 0.3], until=5, **calls.FEW),
    ax=calls.ax(),
)


@pytest.fixture(scope="module")
def case():
    tables = (table.assign(id="MRN" + table["id"].astype(str)) for table in study.tables())
    cohort = jm.Cohort(*tables, unit="years")
    return study.Case(cohort, study.made_up_fit(cohort, draws=2), study.model())


def words(ax):
    """All text of a figure, and the labels from which a later legend would be made."""
    ax.figure.draw_without_rendering()
    found = ax.figure.findobj()
    return " ".join(
        part.get_text() if isinstance(part, Text) else str(part.get_label()) for part in found
    )


@pytest.mark.parametrize("name", DRAWN)
def test_no_id_is_printed(name, case):
    assert "MRN" not in words(DRAWN[name](case))


@pytest.mark.parametrize(
    "draw",
    [
        lambda case, **options: jm.plots.exams(case.cohort, **options),
        lambda case, **options: jm.plots.fitted_trajectories(
            case.fit, case.cohort, "MRN7", **options
        ),
    ],
)
def test_ids_are_printed_on_request_only(draw, case):
    assert "MRN7" not in words(draw(case, ax=calls.ax()))
    assert "MRN7" in words(draw(case, show_ids=True, ax=calls.ax()))
    with pytest.raises(jm.ModelError, match="True or False"):
        draw(case, show_ids="no", ax=calls.ax())
