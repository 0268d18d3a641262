"""``save`` and ``load``: a fit, a sweep or a cross-validation in one netCDF file.

A fit's groups are those of the file. Of a sweep or a cross-validation, the k-th fit is under
``fit_k``, and all else is JSON in the variable ``tables``, where it has a checksum too.
"""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from mcicjm.design.extrapolation import warn
from mcicjm.errors import DataWarning, ModelError
from mcicjm.evaluation.scores import CrossValidation
from mcicjm.evaluation.studies import Study, Sweep
from mcicjm.fits import design_of
from mcicjm.fits.format import FORMAT, FORMAT_VERSION, VERSION
from mcicjm.fits.plain_tables import decode, encode
from mcicjm.fits.sharing import RECALIBRATION, disclosures, shareable
from mcicjm.fits.storage import check_format, checked_fit, read_tree, reading, whole_fit, write_tree

_KIND = "mcicjm_kind"
_KINDS: dict[str, Any] = {kind.__name__: kind for kind in (Sweep, CrossValidation)}


def save(
    idata: xr.DataTree | Sweep | CrossValidation,
    path: str | os.PathLike[str],
    *,
    subjects: bool = True,
    disclose: bool = False,
) -> None:
    """Write a fit, a sweep or a cross-validation to one netCDF file.

    A file that is replaced keeps its permissions.

    Parameters
    ----------
    idata
        What to save. A cross-validation holds its whole cohort.
    path
        Where to write it.
    subjects
        If False, leave out everything about single subjects, such as ids, random effects and
        imputed values, so that the file can be shared. Predictions do not need them.
    disclose
        Whether to share a fit although it holds a level that only a few subjects have, or is from
        a release whose knots were single subjects' values.

    Raises
    ------
    OSError
        If the disk is full or the file is protected. Any earlier file is then as it was.
    ModelError
        With ``subjects=False``, naming whatever would still give a subject away.
    """
    for name, value in {"subjects": subjects, "disclose": disclose}.items():
        if not isinstance(value, bool | np.bool_):
            raise ModelError(f"{name} must be True or False, not {value!r}.")
    if isinstance(idata, Study):
        raise ModelError("A study is kept in its folder=, from which load_study reads it.")
    if isinstance(idata, CrossValidation) and not subjects:
        raise ModelError(
            "A cross-validation is of no use without its cohort, and the differences between its "
            "fits tell of the subjects in each fold. Save it whole, for yourself. To share, send "
            "the table of accuracy() and a fit to the whole cohort."
        )

    def prepared(fit: xr.DataTree) -> xr.DataTree:
        return whole_fit(fit) if subjects else shareable(fit, disclose)

    if not isinstance(idata, Sweep | CrossValidation):
        write_tree(tree := prepared(idata), path)
        # A recalibrated fit has no draws per subject, so it looks fit to send as it is.
        found = RECALIBRATION in tree.children and not disclose and disclosures(design_of(tree))
        if found:
            warn(f"{found} Until then, do not send the file on.", DataWarning)
        return
    tables = {field.name: getattr(idata, field.name) for field in dataclasses.fields(idata)}
    fits = tables.pop("fits")
    labels, listed = (list(fits), fits.values()) if isinstance(fits, Mapping) else (None, fits)
    text = json.dumps(encode([labels, len(fits), tables])).encode()
    attrs = {_KIND: type(idata).__name__, FORMAT: FORMAT_VERSION, VERSION: version("mcicjm")}
    root = xr.Dataset({"tables": ("byte", np.frombuffer(text, np.uint8))}, attrs=attrs)
    write_tree(xr.DataTree(root, {f"fit_{k}": prepared(fit) for k, fit in enumerate(listed)}), path)


def load(path: str | os.PathLike[str]) -> Any:
    """Read the fit, sweep or cross-validation that ``save`` wrote. Nothing in it is run as code."""
    source = Path(path).expanduser()
    tree = read_tree(source)
    if _KIND not in tree.attrs:
        return checked_fit(source, tree)
    check_format(source, tree.attrs.get(FORMAT), FORMAT_VERSION, tree.attrs.get(VERSION))
    with reading(source, "Save it again."):
        kind = _KINDS[tree.attrs[_KIND]]
        labels, count, tables = decode(json.loads(tree["tables"].to_numpy().tobytes()))
        parts = [tree.children[f"fit_{k}"].children for k in range(count)]
    fits = [checked_fit(source, xr.DataTree(children=part)) for part in parts]
    with reading(source, "Save it again."):
        return kind(fits=fits if labels is None else dict(zip(labels, fits, strict=True)), **tables)
