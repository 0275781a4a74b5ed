"""What all tests share: a scratch working folder, the command line, and the public sample files."""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

ROOT = Path(__file__).parent.parent

# A background job inherits these as ignored, and would pass that on to the processes that tests stop.
signal.signal(signal.SIGINT, signal.default_int_handler)
if os.name == "posix":
    signal.signal(signal.SIGHUP, signal.SIG_DFL)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=50,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line("markers", "posix(reason): the test cannot apply on Windows")
    config.addinivalue_line("markers", "windows(reason): the test applies only on Windows")


def pytest_runtest_setup(item):
    for mark in item.iter_markers("windows" if os.name == "posix" else "posix"):
        pytest.skip(mark.args[0])


@pytest.fixture(autouse=True)
def _work_in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cli():
    """Run `h5pack` as a process, and check its exit code unless ``code`` is None."""

    def run(*arguments, code=0, stdin=b"", cwd=None):
        command = [sys.executable, "-m", "h5pack", *map(str, arguments)]
        done = subprocess.run(command, input=stdin, capture_output=True, timeout=120, cwd=cwd)
        done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
        assert code in (None, done.returncode), done.stderr
        return done

    return run


@pytest.fixture
def public():
    """Real files from other projects, which are not part of this repository."""
    folder = ROOT.parent / "shared" / "public"
    if not folder.is_dir():
        pytest.skip("the public sample files are absent")
    return folder


@pytest.fixture
def direct_io(tmp_path):
    """Skip the test unless its folder is on a disk that takes direct I/O."""
    from h5pack.files.disks import open_direct

    with tempfile.TemporaryFile(dir=tmp_path) as file:
        if (direct := open_direct(file.fileno())) is None:
            pytest.skip("needs a file system with direct I/O")
        os.close(direct)
