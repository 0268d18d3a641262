"""Accidents to the cache of compiled code, each in a folder of its own."""

import errno
import os
import subprocess
import sys

import numba
import pytensor.link.numba.cache as pytensors
import pytest

from mcicjm.likelihood import disk_cache


@pytest.fixture
def folder(tmp_path, monkeypatch):
    for module in (pytensors, disk_cache):
        monkeypatch.setattr(module, "NUMBA_CACHE_PATH", tmp_path)
    return tmp_path


def doubling():
    """As a new process would make it."""
    source = "def double(x): return 2 * x"
    scope = {"__name__": __name__}
    function = pytensors.compile_numba_function_src(source, "double", scope, cache_key="key")
    return numba.njit(cache=True)(function)


def overwritten_code(whole):
    """A byte of the machine code changes, which leaves a valid pickle."""
    at = len(whole) // 8
    return whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]


@pytest.mark.parametrize(
    ("suffix", "damage"),
    [
        *((suffix, lambda whole: whole[: len(whole) // 2]) for suffix in ("nbi", "nbc")),
        *((suffix, lambda whole: b"") for suffix in ("nbi", "nbc")),
        *((suffix, lambda whole: bytes(len(whole))) for suffix in ("nbi", "nbc")),
        ("nbc", overwritten_code),
    ],
)
def test_a_damaged_file_is_rebuilt(folder, suffix, damage):
    assert doubling()(2.5) == 5
    (file,) = folder.glob(f"*.{suffix}")
    file.write_bytes(damage(file.read_bytes()))
    for hits in (0, 1):
        function = doubling()
        assert function(3.5) == 7
        assert len(function.stats.cache_hits) == hits


def test_a_full_disk_names_the_setting_and_leaves_no_wrong_code(folder, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    assert doubling()(2) == 4
    next(folder.glob("*.nbi")).write_bytes(b"")
    with monkeypatch.context() as patch:
        patch.setattr(disk_cache._CheckedFiles, "_save_data", full)
        with pytest.raises(OSError, match=r"No space left.*PYTENSOR_FLAGS=base_compiledir="):
            doubling()(2.25)
    assert doubling()(2.25) == 4.5


def test_a_folder_that_cannot_be_made_names_the_setting_which_then_works(tmp_path):
    def load(folder):
        code = (
            "import mcicjm as jm; cohort = jm.Cohort(*jm.datasets.load_pbc());"
            "jm.JointModel({'a': jm.Marker('albumin ~ 1')}).prior_table(cohort)"
        )
        settings = os.environ | {"PYTENSOR_FLAGS": f"base_compiledir={folder}"}
        return subprocess.run([sys.executable, "-c", code], env=settings, capture_output=True)

    (tmp_path / "file").touch()
    message = load(tmp_path / "file" / "cache").stderr.decode().splitlines()[-1]
    assert message.startswith("OSError: Compiled code cannot be written")
    assert "PYTENSOR_FLAGS=base_compiledir=" in message
    assert load(tmp_path / "cache").returncode == 0
    assert (tmp_path / "cache" / "numba").is_dir()
    assert not list(tmp_path.rglob("*.cpp"))  # Damage to PyTensor's C++ modules is not mended.
