"""Fits as single netCDF files."""

from __future__ import annotations

import os
import uuid
from pathlib import Path

import xarray as xr

from mcicjm.errors import ModelError
from mcicjm.fits.format import DESIGN, FORMAT, FORMAT_VERSION, SUBJECTS, design_of, parameter_draws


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
        xr.DataTree.from_dict(groups).to_netcdf(temporary, engine="h5netcdf")
        with temporary.open("r+b") as file:
            os.fsync(file.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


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
    if FORMAT not in attrs or DESIGN not in attrs:
        raise ModelError(f"{str(source)!r} holds no mcicjm fit. Open it with xarray or ArviZ.")
    if str(attrs[FORMAT]) != str(FORMAT_VERSION):
        raise ModelError(
            f"{str(source)!r} has format {attrs[FORMAT]}, and this release reads format "
            f"{FORMAT_VERSION}. Upgrade to mcicjm {attrs.get('mcicjm_version')} or later."
        )
    try:
        parameter_draws(idata)
    except ModelError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, IndexError, RecursionError) as error:
        raise ModelError(
            f"The model stored in {str(source)!r} is damaged ({error!r}). Save the fit again."
        ) from None
    return idata
