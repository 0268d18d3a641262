"""Checked tables of subjects, measurements and examinations. This layer knows nothing of models."""

from mcicjm.data.audit import audit
from mcicjm.data.cohort import Cohort
from mcicjm.data.endpoints import derive_endpoint, endpoint_table
from mcicjm.data.limits import Readings
from mcicjm.data.outcomes import ANY_EVENT, CENSORED

__all__ = [
    "ANY_EVENT",
    "CENSORED",
    "Cohort",
    "Readings",
    "audit",
    "derive_endpoint",
    "endpoint_table",
]
