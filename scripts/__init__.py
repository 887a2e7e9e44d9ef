"""The demo, the benchmarks and the papers' tables: thin callers of the library."""

from pathlib import Path

SHARED = Path(__file__).resolve().parents[2] / "shared"  # data and networks too large for the repository
