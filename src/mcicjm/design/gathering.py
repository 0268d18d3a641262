"""The columns that a model reads, brought into the measurements from wherever they are."""

from __future__ import annotations

from collections.abc import Collection

from mcicjm.data import Cohort
from mcicjm.data.joining import with_exam_columns, with_exam_kind, with_lifted, with_marker
from mcicjm.design.assembly import parse_formulas
from mcicjm.spec import By, Description, HiddenEvent


def gather_columns(
    model: Description, cohort: Cohort, changing: Collection[str] | None = None
) -> Cohort:
    """The cohort with a visit at each exam that holds a marker's reading or a covariate.

    ``changing`` names the covariates that changed within the subjects of a fit.
    """
    if not cohort.names("exams") and not cohort._records.lifted.names:
        return cohort
    records, names = with_lifted(cohort._records, changing or ()), list[str]()
    for formula in (formula for group in parse_formulas(model) for formula in group.values()):
        if formula.response is not None:
            records = with_marker(records, formula.response.expression.variables)
            names += formula.response.expression.variables
        for factor in formula.data_factors():
            if changing is None:  # a first record is a change, so it matters when that was
                records = with_lifted(records, factor.expression.before)
            names += [*factor.expression.variables, *factor.expression.stepped]
    for marker in model.markers.values():
        names += [name for name in marker.family.columns().values() if isinstance(name, str)]
    for event in model.events.values():
        for by in (event.sensitivity, event.specificity) if isinstance(event, HiddenEvent) else ():
            records = with_exam_kind(records, by.column) if isinstance(by, By) else records
    return cohort._of(with_exam_columns(records, names))
