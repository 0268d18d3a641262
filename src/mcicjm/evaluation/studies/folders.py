"""A study's folder: what the study is, and one small file for each fit that has ended."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from mcicjm.errors import ModelError, first_few
from mcicjm.fits.storage import check_format
from mcicjm.fits.writing import write_whole

_MANIFEST, _FORMAT_VERSION = "study.json", 1
REMEDY = "Delete it, and run the study again."


class Folder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()

    def claim(self, manifest: dict[str, Any]) -> None:
        """Take a new or empty folder for this study, or check that the folder is already its."""
        self.path.mkdir(parents=True, exist_ok=True)
        if not any(not file.name.startswith(".") for file in self.path.iterdir()):
            self._write(_MANIFEST, {"format": _FORMAT_VERSION, **manifest})
        found = self.manifest()
        if differing := [
            k for k, v in manifest.items() if json.dumps(v) != json.dumps(found.get(k))
        ]:
            raise self.mismatch(differing)

    def mismatch(self, differing: list[str]) -> ModelError:
        return ModelError(
            f"The folder {str(self.path)!r} belongs to another study, which differs in "
            f"{first_few(differing, 10)}. Give a new folder, or the first study's settings."
        )

    def manifest(self) -> dict[str, Any]:
        found = self._read(_MANIFEST) if (self.path / _MANIFEST).is_file() else None
        if not isinstance(found, dict) or "mcicjm_version" not in found:
            raise ModelError(
                f"The folder {str(self.path)!r} holds no simulation study. A study needs a new or "
                "empty folder, or its own."
            )
        check_format(self.path, found.get("format", 1), _FORMAT_VERSION, found["mcicjm_version"])
        return found

    def file_of(self, replicate: int, model: int) -> Path:
        return self.path / f"fit-{replicate:05d}-{model}.json"

    def add(self, replicate: int, model: int, record: dict[str, Any]) -> None:
        self._write(self.file_of(replicate, model).name, record)

    def records(self) -> dict[tuple[int, int], dict[str, Any]]:
        """The fits that have ended, in order of replicate and of the model's position."""
        found = {}
        for file in self.path.glob("fit-*-*.json"):
            _, replicate, model = file.stem.split("-", 2)
            if replicate.isdecimal() and model.isdecimal():
                found[int(replicate), int(model)] = self._read(file.name)
        return dict(sorted(found.items()))

    def _read(self, name: str) -> Any:
        try:
            return json.loads((self.path / name).read_text("utf-8"))
        except (ValueError, RecursionError):
            raise ModelError(f"{str(self.path / name)!r} is damaged. {REMEDY}") from None

    def _write(self, name: str, content: Any) -> None:
        write_whole(self.path / name, json.dumps(content).encode())
