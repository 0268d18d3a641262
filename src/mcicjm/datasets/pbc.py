"""The Mayo Clinic trial in primary biliary cholangitis, with its follow-up visits."""

from __future__ import annotations

from importlib.resources import files
from typing import NamedTuple

import pandas as pd

from mcicjm.data.times import DAYS_IN


class PBCTables(NamedTuple):
    """The two tables of the trial, in the order that ``Cohort`` takes them."""

    subjects: pd.DataFrame
    measurements: pd.DataFrame


def load_pbc() -> PBCTables:
    """The 312 patients and 1,945 visits of the Mayo Clinic trial in primary biliary cholangitis.

    Returns
    -------
    subjects : pandas.DataFrame
        ``id``; ``time``, the end of follow-up in years; ``status``, one of ``"censored"``,
        ``"transplant"`` and ``"death"``; ``trt``, 1 for D-penicillamine and 0 for placebo;
        ``age`` in years; ``sex``; ``female``, 1 or 0; and ``age_c``, (age - 50) / 10.
    measurements : pandas.DataFrame
        ``id``; ``time`` in years; the signs ``ascites``, ``hepato``, ``spiders`` and ``edema``;
        the laboratory values ``bili``, ``chol``, ``albumin``, ``alk.phos``, ``ast``, ``platelet``
        and ``protime``; and the histologic ``stage``.

    Notes
    -----
    This is ``pbcseq`` from Terry Therneau's R package survival (LGPL), with days divided by
    365.25. Values are more often missing at the last visit before death or transplant.

    References
    ----------
    Murtaugh PA et al. Primary biliary cirrhosis: prediction of short-term survival based on
    repeated patient visits. Hepatology 1994;20:126-134.

    Examples
    --------
    >>> cohort = Cohort(*load_pbc(), unit="years")  # doctest: +SKIP
    """
    with (files("mcicjm.datasets") / "pbcseq.csv").open("rb") as file:
        visits = pd.read_csv(file)
    first = visits.drop_duplicates("id").reset_index(drop=True)
    subjects = pd.DataFrame(
        {
            "id": first["id"],
            "time": first["futime"] / DAYS_IN["years"],
            "status": first["status"].map({0: "censored", 1: "transplant", 2: "death"}),
            "trt": first["trt"],
            "age": first["age"],
            "sex": first["sex"],
            "female": (first["sex"] == "f").astype("int64"),
            "age_c": (first["age"] - 50) / 10,
        }
    )
    measurements = visits.drop(columns=["futime", "status", "trt", "age", "sex", "day"])
    measurements.insert(1, "time", visits["day"] / DAYS_IN["years"])
    return PBCTables(subjects, measurements)
