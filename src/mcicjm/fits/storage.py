"""Fits as single netCDF files."""

from __future__ import annotations

import json
import os
import uuid
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xarray as xr

from mcicjm.design.parameters import prior_frame
from mcicjm.errors import InputError, ModelError
from mcicjm.fits.format import FORMAT, FORMAT_VERSION, PRIORS, SUBJECTS, design_of, parameter_draws
from mcicjm.fits.totals import stored_totals


def save(idata: xr.DataTree, path: str | os.PathLike[str], *, subjects: bool = True) -> None:
    """Write a fit to one netCDF file. A failed write leaves any earlier file as it was.

    Parameters
    ----------
    idata
        A fit.
    path
        Where to write it.
    subjects
        If False, leave out everything indexed by subject (ids, random effects, imputed values),
        so that the file can be shared. Predictions for new subjects do not need them.
    """
    design_of(idata)
    groups = {node.path: node.to_dataset() for node in idata.subtree}
    if not subjects:
        count = groups.pop(f"/{SUBJECTS}", xr.Dataset()).sizes.get("subject")
        for name, group in groups.items():
            # A variable from extend= may run over the subjects without saying so.
            unnamed = [
                dim for dim, size in group.sizes.items() if "_dim_" in str(dim) and size == count
            ]
            groups[name] = group.drop_dims(["subject", *unnamed], errors="ignore")
        groups = {name: group for name, group in groups.items() if group.data_vars}
    target = Path(path).expanduser().resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {str(target.parent)!r} to save the fit in.")
    temporary = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        tree = xr.DataTree.from_dict(groups)
        checksums = {node.path: _checksums(node) for node in tree.subtree}
        tree.to_netcdf(temporary, engine="h5netcdf", encoding=checksums)
        with temporary.open("r+b") as file:
            os.fsync(file.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def _checksums(group: xr.DataTree) -> dict[Hashable, dict[str, Any]]:
    """Without them, a damaged copy of the draws would load as other numbers."""
    return {
        # A chunk per chain, since the default chunks overhang and so waste space.
        name: {
            "fletcher32": True,
            "chunksizes": tuple(1 if d == "chain" else n for d, n in values.sizes.items()),
        }
        for name, values in group.data_vars.items()
        if values.dtype.kind in "biuf" and values.ndim and values.size
    }


def load(path: str | os.PathLike[str]) -> xr.DataTree:
    """Read a fit that ``save`` wrote. Nothing in the file is run as code."""
    source = Path(path).expanduser()
    if not source.is_file():
        raise FileNotFoundError(f"There is no file {str(source)!r}.")
    try:
        idata = xr.load_datatree(source.resolve(), engine="h5netcdf", phony_dims="sort")
    except (OSError, ValueError, KeyError, RuntimeError) as error:
        raise ModelError(
            f"{str(source)!r} is not a whole netCDF file: it is cut short, damaged or of another "
            f"kind ({error}). Copy or save the fit again."
        ) from None
    attrs = idata["posterior"].attrs if "posterior" in idata.children else {}
    if FORMAT not in attrs:
        raise ModelError(f"{str(source)!r} holds no mcicjm fit. Open it with xarray or ArviZ.")
    check_format(source, attrs[FORMAT], FORMAT_VERSION, attrs.get("mcicjm_version"))
    with reading(source, "Save the fit again."):
        parameter_draws(idata)
        prior_frame(json.loads(attrs[PRIORS]))
        stored_totals(idata)
    return idata


def check_format(source: Path, found: object, readable: int, written_by: object) -> None:
    if str(found) not in map(str, range(1, readable + 1)):
        raise ModelError(
            f"{str(source)!r} has format {found}, and this release reads up to format "
            f"{readable}. Upgrade to mcicjm {written_by} or later."
        )


@contextmanager
def reading(source: Path, remedy: str) -> Iterator[None]:
    """Blame the file for whatever goes wrong while its contents are interpreted."""
    try:
        yield
    except InputError as error:
        raise ModelError(*(f"In {str(source)!r}: {text}" for text in error.problems)) from None
    except (
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        ArithmeticError,
        RecursionError,
    ) as error:
        raise ModelError(f"{str(source)!r} is damaged ({error!r}). {remedy}") from None
