"""Fits as single netCDF files."""

from __future__ import annotations

import json
import os
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import xarray as xr

from mcicjm.design.parameters import prior_frame
from mcicjm.errors import InputError, ModelError
from mcicjm.fits.format import (
    FORMAT,
    FORMAT_VERSION,
    PRIORS,
    VERSION,
    groups_of,
    parameter_draws,
    posterior_of,
    stamped,
)
from mcicjm.fits.stamps import FIT_ID
from mcicjm.fits.totals import stored_totals
from mcicjm.fits.writing import write_whole


def write_tree(tree: xr.DataTree, path: str | os.PathLike[str]) -> None:
    # Into memory first, because HDF5 crashes the interpreter if a disk fills while it writes.
    checksums = {node.path: _checksums(node) for node in tree.subtree}
    write_whole(path, tree.to_netcdf(engine="h5netcdf", encoding=checksums))


def whole_fit(idata: xr.DataTree) -> xr.DataTree:
    """A tree of its own with all that a fit holds. One that could not be loaded is refused."""
    parameter_draws(idata)
    groups = {name: node.to_dataset() for name, node in idata.subtree_with_keys}
    groups = groups if "posterior" in groups else {}
    return xr.DataTree.from_dict(groups | {"posterior": posterior_of(idata)})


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


def read_tree(source: Path) -> xr.DataTree:
    if not source.is_file():
        raise FileNotFoundError(f"There is no file {str(source)!r}.")
    try:
        return xr.load_datatree(source.resolve(), engine="h5netcdf", phony_dims="sort")
    except (OSError, ValueError, KeyError, RuntimeError) as error:
        raise ModelError(
            f"{str(source)!r} is not a whole netCDF file: it is cut short, damaged or of another "
            f"kind ({error}). Copy or save the fit again."
        ) from None


def checked_fit(source: Path, idata: xr.DataTree) -> xr.DataTree:
    """The fit in a tree that was read from this file."""
    attrs = idata["posterior"].attrs if "posterior" in idata.children else {}
    if FORMAT not in attrs:
        raise ModelError(f"{str(source)!r} holds no mcicjm fit. Open it with xarray or ArviZ.")
    check_format(source, attrs[FORMAT], FORMAT_VERSION, attrs.get(VERSION))
    with reading(source, "Save the fit again."):
        vectors = parameter_draws(idata)
        prior_frame(json.loads(attrs[PRIORS]))
        stored_totals(idata)
    if FIT_ID not in idata["posterior"].coords:
        # An older fit. If it was saved with labels that repeat, its draws must stay unmarked.
        with suppress(ModelError):
            groups = stamped(groups_of(idata), vectors)
            idata = xr.DataTree.from_dict({"/": idata.to_dataset(), **groups})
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
