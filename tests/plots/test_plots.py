import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from results import handmade
from results.handmade import SUBJECTS, VISITS

import mcicjm as jm
from mcicjm.plots.drawing import decimal_ticks

EXAMS = pd.DataFrame({"id": ["a", "a", "b"], "time": [1.0, 2.0, 3.0], "positive": [0, 0, 1]})
LIMITED = VISITS.assign(y=["<1", "2", ">3", "0", "1", "2", "2", "1"])


@pytest.fixture
def ax():
    """Axes that must still draw, with matplotlib's settings untouched, when the test ends."""
    settings, figure = matplotlib.rcParams.copy(), Figure(dpi=40)
    yield figure.subplots()
    FigureCanvasAgg(figure).draw()
    assert dict.items(matplotlib.rcParams) == dict.items(settings)


def curves(ax):
    return {line.get_label(): line.get_xydata() for line in ax.lines}


def points(ax, symbol):
    found = [line.get_xydata() for line in ax.lines if line.get_marker() == symbol]
    return np.concatenate(found).tolist()


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_trajectories_mark_limits(ax):
    assert jm.plots.trajectories(handmade.cohort(visits=LIMITED), "y", by="arm", ax=ax) is ax
    assert ax.collections[0].get_segments()[0].tolist() == [[0, 1], [1, 2], [2, 3]]
    assert (points(ax, "v"), points(ax, "^")) == ([[0, 1]], [[2, 3]])
    assert legend(ax) == ["arm = new: median", "arm = old: median", "below limit", "above limit"]
    assert ax.get_xlabel() == "Time (years)"


def test_a_large_cohort_is_sampled_and_says_so(ax):
    ids = np.arange(3000)
    visits = pd.DataFrame({"id": ids.repeat(2), "time": [0, 1] * 3000, "y": ids.repeat(2)})
    jm.plots.trajectories(jm.Cohort(pd.DataFrame({"id": ids}), visits), "y", ax=ax)
    assert len(ax.collections[0].get_segments()) == 150
    assert ax.texts[0].get_text() == "150 of 3,000 subjects drawn"
    assert curves(ax)["all subjects: median"].tolist() == [[0, 1499.5], [1, 1499.5]]


def test_a_binary_marker_shows_its_share(ax):
    jm.plots.trajectories(handmade.cohort(), "sign", ax=ax)
    assert curves(ax)["all subjects: mean"][0, 1] == 0.5


def test_exams_sit_on_their_subjects(ax):
    jm.plots.exams(handmade.cohort(exams=EXAMS), show_ids=True, ax=ax)
    assert [text.get_text() for text in ax.get_yticklabels()] == ["a", "d", "b", "c"]
    assert curves(ax)["negative exam"].tolist() == [[1, 0], [2, 0]]
    assert curves(ax)["positive exam"].tolist() == [[3, 2]]
    assert curves(ax)["death"].tolist() == [[6, 2], [4, 3]]


def test_incidence_has_numbers_at_risk(ax):
    jm.plots.observed_incidence(handmade.cohort(), ax=ax)
    assert curves(ax)["death"][-1].tolist() == [10, 0.5]
    labels = [text.get_text() for text in ax.get_xticklabels()]
    assert labels == ["0\n(4)", "2\n(4)", "4\n(4)", "6\n(3)", "8\n(2)", "10\n(1)"]


def test_fitted_trajectories(ax):
    fit, cohort = handmade.thinned_fit(), handmade.cohort(visits=LIMITED)
    jm.plots.fitted_trajectories(fit, cohort, "a", show_ids=True, ax=ax)
    table = jm.fitted_trajectories(fit, cohort.select("a"))
    assert_allclose(curves(ax)["id a"], table[["time", "value"]])
    assert (points(ax, "v"), points(ax, "o"), points(ax, "^")) == ([[0, 1]], [[1, 2]], [[2, 3]])


def test_fitted_trajectories_choose_subjects(ax):
    jm.plots.fitted_trajectories(handmade.thinned_fit(), handmade.cohort(), ax=ax)
    assert legend(ax) == ["subject A", "subject B", "subject C", "subject D"]


def test_mean_trajectories_are_named_by_what_differs(ax):
    jm.plots.mean_trajectory(handmade.linear_fit(), {"age": [0, 50]}, [0, 2], ax=ax)
    assert curves(ax)["age = 0"].tolist() == [[0, 1], [2, 2]]
    assert curves(ax)["age = 50"].tolist() == [[0, 2], [2, 3]]


def test_hazards_of_several_fits_keep_the_names_as_text(ax):
    fit = handmade.linear_fit()
    other = handmade.with_draws(fit, {("death", "log_rate"): [-1.0]})
    jm.plots.baseline_hazard({"_first": fit, r"$\nonsense$": other}, ax=ax)
    assert legend(ax) == [" _first, death", r"\$\nonsense\$, death"]
    assert_allclose([line.get_ydata()[0] for line in ax.lines], np.exp([-4, -1]))
    assert ax.get_ylabel() == "Baseline hazard (per year)"


def test_forest_aligns_fits_with_different_terms(ax):
    model = jm.JointModel(events={"death": jm.Event("age + arm", jm.Exponential())})
    values = {("death", "age"): 0.1, ("death", "arm"): 0.2, ("death", "log_rate"): 0}
    fits = {"joint": handmade.linear_fit(), "plain": model.at(values, handmade.cohort())}
    jm.plots.forest(fits, per={"age": 10}, ax=ax)
    labels = [text.get_text() for text in ax.get_yticklabels()]
    assert labels == ["death", "arm[T.old]", "value(y)", "age, per 10"]
    ratio, row = curves(ax)["plain"].T
    assert dict(zip(row.round(), np.log(ratio), strict=True)) == pytest.approx({1: 0.2, 3: 1})
    with pytest.raises(jm.ModelError, match="Did you mean 'age'"):
        jm.plots.forest(fits, per={"agee": 10}, ax=ax)


def test_without_axes_a_new_figure_is_made():
    import matplotlib.pyplot as plt

    ax = jm.plots.forest(handmade.linear_fit())
    assert plt.fignum_exists(ax.figure.number)
    plt.close(ax.figure)


def test_refusals(ax):
    fits = [handmade.linear_fit(), handmade.linear_fit(handmade.cohort(SUBJECTS, unit="days"))]
    with pytest.raises(jm.ModelError, match="separate axes"):
        jm.plots.baseline_hazard(fits, ax=ax)
    with pytest.raises(jm.DataError, match="baseline covariate"):
        jm.plots.trajectories(handmade.cohort(), "y", by="dose", ax=ax)
    with pytest.raises(jm.DataError, match="max_subjects must be"):
        jm.plots.exams(handmade.cohort(), max_subjects=0, ax=ax)


def test_a_long_legend_does_not_squeeze_its_axes():
    figure = Figure((7, 3), dpi=40, layout="constrained")
    left, right = figure.subplots(1, 2)
    jm.plots.trajectories(handmade.cohort(visits=LIMITED), "y", by="arm", ax=left)
    FigureCanvasAgg(figure).draw()
    assert left.get_legend().get_window_extent().width <= left.bbox.width
    assert right.get_position().width > 0.4


@pytest.mark.parametrize(("limits", "some"), [((0.6, 4.4), "1.5"), ((0.002, 0.04), "0.005")])
def test_logarithmic_axes_have_plain_numbers(ax, limits, some):
    ax.set(yscale="log", ylim=limits)
    decimal_ticks(ax.yaxis)
    shown = [
        t.get_text() for t in ax.get_yticklabels() if limits[0] <= float(t.get_text()) <= limits[1]
    ]
    assert some in shown
    assert 4 <= len(shown) <= 7
