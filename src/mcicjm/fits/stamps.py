"""Marks on each draw that go wherever xarray's selections and concatenations take it.

The labels of chains and draws cannot serve: they repeat once fits are joined, and are often
renumbered. Nor can attributes, of which a concatenation keeps only the first fit's.
"""

from __future__ import annotations

import json
import zlib
from collections.abc import Iterable

import numpy as np
import xarray as xr

from mcicjm.errors import ModelError

#: Coordinates by chain and draw: which model and data a draw is of, and which draw of which run.
FIT_ID, DRAW_ID = "fit_id", "draw_id"
#: With the subjects' draws, where those are fewer than the posterior's: the parameters at each.
PARAMETERS, POSITION = "parameters", "parameter_position"
DRAWN = ("chain", "draw")
_PER_CHAIN = 2**22  # which keeps an id within the whole numbers that a float holds


def checksum(descriptions: Iterable[str]) -> int:
    """Of texts in JSON. Rounding spares it a machine's last bits."""
    read = [json.loads(text, parse_float=lambda x: f"{float(x):.7g}") for text in descriptions]
    return zlib.crc32(json.dumps(read).encode())


def draw_ids(vectors: np.ndarray) -> np.ndarray:
    """For vectors shaped (chains, draws, layout). Within a chain they rise by one."""
    chains = [zlib.crc32(own.tobytes(), k) >> 1 for k, own in enumerate(vectors)]
    return np.array(chains, np.int64)[:, None] * _PER_CHAIN + np.arange(vectors.shape[1])


def by_draw(group: xr.Dataset, name: str) -> np.ndarray:
    """A variable with chain and draw as its first axes, even if a selection took one away."""
    variable = group[name].variable
    sizes = {dim: group.sizes[dim] for dim in DRAWN} | dict(variable.sizes)
    return variable.set_dims(sizes).to_numpy()


def tie(subjects: xr.Dataset, posterior: xr.Dataset, vectors: np.ndarray) -> xr.Dataset:
    """The subjects' draws, tied for good to those of the posterior that now have their labels."""
    places = []
    for dim in DRAWN:
        theirs, own = posterior.get_index(dim), subjects.get_index(dim)
        if theirs.equals(own):
            places.append(np.arange(len(own)))
        elif theirs.is_unique and own.is_unique:
            places.append(theirs.get_indexer(own))
        else:
            raise ModelError(
                f"The labels of {dim!r} repeat, so the subjects' draws cannot be matched to the "
                "posterior's. Open each fit with load before you join them."
            )
    rows, matched = np.ix_(*places), np.outer(*(place >= 0 for place in places))
    ids = np.where(matched, by_draw(posterior, DRAW_ID)[rows], -1)
    subjects = subjects.assign_coords({DRAW_ID: (DRAWN, ids)})
    if subjects.sizes["draw"] < posterior.sizes["draw"]:
        # Thinning both groups by position may leave them no draw in common.
        subjects[PARAMETERS] = (
            (*DRAWN, POSITION),
            np.where(matched[..., None], vectors[rows], np.nan),
        )
        subjects.coords[POSITION] = np.arange(vectors.shape[2])
    return subjects


def pair(
    subjects: xr.Dataset, posterior: xr.Dataset, vectors: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Which of the subjects' draws go with this posterior, and the parameter vector at each.

    They are those within the stretch that it still has of each chain. They are given by position
    with the chains laid end to end.
    """
    known, first = np.unique(by_draw(posterior, DRAW_ID).astype(np.int64), return_index=True)
    ids = np.nan_to_num(by_draw(subjects, DRAW_ID), nan=-1).astype(np.int64).ravel()
    after = np.searchsorted(known, ids).clip(max=len(known) - 1)
    before = known[(after - 1).clip(min=0)]
    found, usable = np.concatenate(vectors)[first[after]], known[after] == ids
    if PARAMETERS in subjects and subjects.sizes.get(POSITION) == vectors.shape[2]:
        stored = np.concatenate(by_draw(subjects.sortby(POSITION), PARAMETERS))
        whole = ~np.isnan(stored).any(axis=1)
        if (stored != found)[usable & whole].any():
            raise ModelError(
                "The posterior's values have been changed, so the subjects' draws no longer go "
                "with them. Use the fit as it was, or predict_marker, which needs only a cohort."
            )
        same_chain = before // _PER_CHAIN == known[after] // _PER_CHAIN
        between = whole & same_chain & (before < ids) & (ids < known[after])
        found[between], usable = stored[between], usable | between
    return np.flatnonzero(usable), found[usable]
