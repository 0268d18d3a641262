"""PyTensor's cache of compiled code, made to survive damage and to explain a failed write."""

from __future__ import annotations

import pickle
from hashlib import sha256
from pathlib import Path
from typing import Any

from numba.core import caching
from pytensor.link.numba.cache import NUMBA_CACHE_PATH

from mcicjm.errors import unwritable_cache

# Unpickling stops before this mark, so PyTensor on its own still reads the files.
_MARK = b"\nsha256:"
_NUMBAS_FILES = caching.IndexDataCacheFile


class _CheckedFiles(_NUMBAS_FILES):  # type: ignore[misc, valid-type]
    """One function's files. A damaged one counts as absent, so it is compiled and written anew."""

    def _dump(self, content: Any) -> bytes:
        pickled = super()._dump(content)
        return pickled + _MARK + sha256(pickled).digest()

    def _load_data(self, name: str) -> Any:
        whole = Path(self._data_path(name)).read_bytes()
        pickled, mark, digest = whole.rpartition(_MARK)
        # Damaged machine code can unpickle, and would then crash or give wrong numbers.
        if mark and sha256(pickled).digest() != digest:
            return None
        try:
            return pickle.loads(whole)
        except Exception:  # Unpickling may raise anything.
            return None

    def _load_index(self) -> dict[Any, str]:
        try:
            return super()._load_index()
        except Exception:
            return {}

    def save(self, key: Any, data: Any) -> None:
        try:
            super().save(key, data)
        except OSError as error:
            raise unwritable_cache(error) from None

    def _save_index(self, overloads: dict[Any, str]) -> None:
        # The newest entry's file is written after the index. One left from a lost index must not
        # pass for it if that write fails.
        for name in list(overloads.values())[-1:]:
            Path(self._data_path(name)).unlink(missing_ok=True)
        super()._save_index(overloads)


def _files(cache_path: Any, **options: Any) -> Any:
    kind = _CheckedFiles if cache_path == NUMBA_CACHE_PATH else _NUMBAS_FILES
    return kind(cache_path, **options)


def install() -> None:
    """PyTensor makes its own Numba functions, so only Numba can hand them this class."""
    caching.IndexDataCacheFile = _files
