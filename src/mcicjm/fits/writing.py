"""Writing a file so that it appears whole or not at all."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import stat
import uuid
from pathlib import Path


def write_whole(path: str | os.PathLike[str], content: bytes | memoryview) -> None:
    """Write under another name, then rename. A file that is replaced keeps its permissions.

    A symbolic link stays, and the file that it points to is replaced.
    """
    target = Path(path).expanduser().resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {str(target.parent)!r} to save in.")
    if replacing := target.exists():
        if not target.is_file():
            raise OSError(errno.EINVAL, "This is a folder or a device. Name a file", str(target))
        # Renaming would get round the protection.
        if not os.access(target, os.W_OK):
            raise PermissionError(errno.EACCES, "The file is read-only", str(target))
    temporary, mode = target.with_name(f".{uuid.uuid4().hex}.tmp"), 0o600 if replacing else 0o666
    try:
        with open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if replacing:
            _copy_permissions(target, temporary)
        temporary.replace(target)
    except OSError as error:
        reason = f"{error.strerror}, so nothing was saved, and any earlier file is as it was"
        raise OSError(error.errno, reason, str(target)) from error
    finally:
        temporary.unlink(missing_ok=True)


def _copy_permissions(old: Path, new: Path) -> None:
    """Its group, its owner, its mode and any access list, as far as this user may set them."""
    before = old.stat()
    for owners in [(-1, before.st_gid), (before.st_uid, -1)] if hasattr(os, "chown") else ():
        with contextlib.suppress(PermissionError):
            os.chown(new, *owners)
    shutil.copystat(old, new)
    os.utime(new)
    if new.stat().st_gid != before.st_gid:
        # What one group was allowed must not pass to another.
        new.chmod(stat.S_IMODE(before.st_mode) & ~stat.S_IRWXG)
