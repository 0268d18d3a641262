"""A file appears whole or not at all, and is never open to more people than before."""

import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest

import mcicjm as jm

pytestmark = pytest.mark.skipif(os.name != "posix", reason="These are POSIX limits and modes.")
OLD = Path(__file__).with_name("format1.nc")
FULL_DISK = """
import resource, signal, sys
import mcicjm as jm
from mcicjm.evaluation.studies.folders import Folder

fit, folder = jm.load(sys.argv[1]), sys.argv[2]
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
for write in (
    lambda: jm.save(fit, folder + "/old.nc"),
    lambda: jm.save(fit, folder + "/new.nc"),
    lambda: Folder(folder).add(0, 0, {"text": "x" * 30_000}),
):
    try:
        write()
    except OSError as error:
        print(error)
"""


@pytest.fixture(scope="module")
def fit():
    return jm.load(OLD)


def mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


def test_a_full_disk_is_an_error_that_leaves_the_folder_as_it_was(tmp_path):
    (old := tmp_path / "old.nc").write_bytes(b"earlier")
    command = [sys.executable, "-B", "-c", FULL_DISK, OLD, tmp_path]
    said = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    for line, name in zip(said, ["old.nc", "new.nc", "fit-00000-0.json"], strict=True):
        assert "nothing was saved" in line
        assert name in line
    assert (list(tmp_path.iterdir()), old.read_bytes()) == ([old], b"earlier")


@pytest.mark.parametrize("before", [0o600, 0o640, 0o666])
def test_a_file_keeps_its_mode_and_is_private_meanwhile(fit, before, tmp_path, monkeypatch):
    (path := tmp_path / "fit.nc").touch()
    path.chmod(before)
    os.utime(path, (0, 0))
    meanwhile = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: meanwhile.append(mode(descriptor)))
    jm.save(fit, path)
    assert (mode(path), meanwhile) == (before, [0o600])
    assert path.stat().st_mtime > 0


def test_a_new_file_gets_the_usual_mode(fit, tmp_path):
    (tmp_path / "usual").touch()
    jm.save(fit, tmp_path / "fit.nc")
    assert mode(tmp_path / "fit.nc") == mode(tmp_path / "usual")


def test_a_link_stays_and_its_file_stays_private(fit, tmp_path):
    (real := tmp_path / "real.nc").touch(0o600)
    (link := tmp_path / "link.nc").symlink_to(real)
    jm.save(fit, link)
    assert (link.is_symlink(), mode(real)) == (True, 0o600)
    assert jm.load(real).identical(fit)


def test_a_protected_file_or_a_folder_is_not_replaced(fit, tmp_path, monkeypatch):
    with pytest.raises(OSError, match="a folder"):
        jm.save(fit, tmp_path)
    (path := tmp_path / "fit.nc").write_bytes(b"earlier")
    monkeypatch.setattr(os, "access", lambda path, how: False)  # no mode stops an administrator
    with pytest.raises(PermissionError, match="read-only"):
        jm.save(fit, path)
    assert path.read_bytes() == b"earlier"


def test_an_interrupted_save_leaves_nothing(fit, tmp_path, monkeypatch):
    def interrupt(descriptor):
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        jm.save(fit, tmp_path / "fit.nc")
    assert not list(tmp_path.iterdir())
