"""The columns that a model reads, brought into the measurements from wherever they are."""

from __future__ import annotations

from mcicjm.data import Cohort
from mcicjm.data.joining import with_exam_columns, with_marker
from mcicjm.design.assembly import parse_formulas
from mcicjm.spec import Description


def gather_columns(model: Description, cohort: Cohort) -> Cohort:
    """The cohort with a visit at each exam that holds a marker's reading or a covariate."""
    if not cohort.names("exams") and not cohort._records.lifted:
        return cohort
    records, names = cohort._records, list[str]()
    for formula in (formula for group in parse_formulas(model) for formula in group.values()):
        if formula.response is not None:
            records = with_marker(records, formula.response.expression.variables)
            names += formula.response.expression.variables
        for factor in formula.data_factors():
            names += [*factor.expression.variables, *factor.expression.stepped]
    for marker in model.markers.values():
        names += [name for name in marker.family.columns().values() if isinstance(name, str)]
    return cohort._of(with_exam_columns(records, names))
