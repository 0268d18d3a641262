"""A model in words, for printing."""

from __future__ import annotations

from mcicjm.design import default_priors as defaults
from mcicjm.design.hazard_priors import HAZARD_WIDTH
from mcicjm.spec import Description, HiddenEvent, PSpline, Shared, Unknown
from mcicjm.spec.axes import SMOOTHING
from mcicjm.spec.baselines import LEVEL_SCALE


def outline(model: Description) -> dict[str, list[tuple[str, str]]]:
    """Titled lists of (name, text)."""
    markers = [
        (name, f"{marker.formula}; random: {marker.random}; {marker.family}")
        for name, marker in model.markers.items()
    ]
    events = []
    for name, event in model.events.items():
        flags = "; frailty" * event.frailty + "; declared distinct" * event.distinct
        events.append((name, f"{event.formula}; {event.baseline}{flags}"))
        if isinstance(event, HiddenEvent):
            chances = ("sensitivity", "specificity", "prevalence")
            values = [f"{t} {v}" for option in chances for t, v in event.accuracy(option).items()]
            then = f"; {event.after_positive} after a positive" * bool(event.after_positive)
            events.append(("", f"hidden: {', '.join(values)}{then}"))
    options = [("correlated", str(model.correlated))] * (model.correlated is not True)
    options += [("missing", str(model.missing))] * (model.missing != "refuse")
    options += [("selection", "False")] * (not model.selection)
    sections = {
        "Markers": markers,
        "Events": events,
        "Endpoints (no hazard)": [(name, str(rule)) for name, rule in model.endpoints.items()],
        "Options": options,
        "Priors given": [(": ".join(key), str(prior)) for key, prior in model.priors.items()],
        "Default priors (s is a marker's SD; prior_table(cohort) has the numbers)": _defaults(
            model
        ),
    }
    return {title: rows for title, rows in sections.items() if rows}


def _defaults(model: Description) -> list[tuple[str, str]]:
    markers, events = model.markers.values(), model.events.values()
    scalars = {
        term
        for marker in markers
        for term, value in marker.family.parameters(1.0).items()
        if isinstance(value, Unknown)
    }
    marker_width, hazard_width = f"{defaults.MARKER_WIDTH:g} s", f"{HAZARD_WIDTH:g}"
    rows = [
        (
            markers,
            "marker intercept",
            f"Normal(the marker's mean, {marker_width}), at average covariates",
        ),
        (markers, "marker terms", f"Normal(0, {marker_width} / the term's SD)"),
        ("sigma" in scalars, "sigma", "HalfStudentT(3, s)"),
        (markers, "random effect SDs", "HalfStudentT(3, s / the term's SD)"),
        (markers, "correlations", str(defaults.CORRELATION)),
        (
            any(isinstance(marker.random, Shared) for marker in markers),
            "loadings",
            f"Normal(0, {marker_width} / the lender's SD)",
        ),
        (events, "hazard terms", f"Normal(0, {hazard_width} / the term's SD)"),
        (events, "log baseline", f"Normal(log crude rate, {LEVEL_SCALE:g}), at average covariates"),
        (
            any(isinstance(e.baseline, PSpline) for e in events),
            "spline smoothing",
            str(SMOOTHING),
        ),
        (any(event.frailty for event in events), "frailty SD", str(defaults.FRAILTY)),
    ]
    return [(name, text) for applies, name, text in rows if applies]
