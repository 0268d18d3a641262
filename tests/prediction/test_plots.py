import matplotlib
import pytest
from numpy.testing import assert_allclose
from prediction.cases import EXAMS, NEGATIVES, READINGS, constant, record, rich

import mcicjm as jm
from mcicjm.plots.prediction import frontier, patient

matplotlib.use("Agg")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    import matplotlib.pyplot as plt

    plt.close("all")


def lines(ax):
    return {line.get_label(): line.get_xydata() for line in ax.lines}


def test_each_panel_shows_only_what_was_known():
    fit, cohort = rich(), record(EXAMS, READINGS, 2.5)
    panels = patient(fit, cohort, [0.5, 2.5], until=6, exams=[4])
    assert "negative exam" not in lines(panels[0])
    assert_allclose(lines(panels[1])["negative exam"][:, 0], [1, 2])
    for ax, landmark, seen in zip(panels, [0.5, 2.5], [1, 2], strict=True):
        risks = jm.predict_risk(fit, cohort, landmark, [landmark, 6])
        assert_allclose(lines(ax)["onset"][[0, -1], 1], risks["risk"][:2], atol=1e-4)
        (dots,) = [line for line in ax.child_axes[0].lines if line.get_marker() == "."]
        assert_allclose(dots.get_xydata(), READINGS[:seen])
    panels[0].figure.canvas.draw()


def test_a_subject_whose_event_has_come_gets_no_curve():
    ax = patient(constant(), record(NEGATIVES, end=3, status="other"))
    assert [text.get_text() for text in ax.texts] == ["No risks: other"]


def test_frontier_places_the_fixed_schedules():
    table = jm.exam_frontier(constant(), record(NEGATIVES), exams={"_$5$ plan": [4, 8]})
    ax = frontier(table)
    assert_allclose(
        lines(ax)[r" _\$5\$ plan"][0], table.iloc[-1][["expected_exams", "delay"]].tolist()
    )
    ax.figure.canvas.draw()
    with pytest.raises(jm.ModelError, match="exam_frontier"):
        frontier(table.drop(columns="delay"))
