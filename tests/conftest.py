import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import jax
import pytest
from hypothesis import settings

ROOT = Path(__file__).resolve().parents[1]

# A shell starts background jobs with Ctrl-C ignored, and the tests of interrupts would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
jax.config.update("jax_numpy_rank_promotion", "raise")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    folder = ROOT.parent / "shared"
    if not folder.is_dir():
        pytest.skip("needs the reference data in ../shared")
    return folder


@pytest.fixture(scope="session")
def cli(tmp_path_factory):
    """cli("jaxopt_ima", "solve", ...) runs a command in a new process."""
    environment = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path_factory.mktemp("xla")), **os.environ}

    def run(package, *arguments, **options):
        line = [sys.executable, "-m", package, *map(str, arguments)]
        return subprocess.run(line, capture_output=True, text=True, env=environment, check=False, **options)

    return run


@pytest.fixture
def browser(tmp_path):
    """browser(page) is the page's DOM once Chromium has loaded it and run its scripts."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not chromium:
        pytest.skip("needs Chromium")
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update"]
    flags += [f"--user-data-dir={tmp_path / 'profile'}"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("--no-sandbox")

    def load(page):
        line = [chromium, *flags, "--dump-dom", Path(page).resolve().as_uri()]
        return subprocess.run(line, capture_output=True, text=True, check=True, timeout=180).stdout

    return load
