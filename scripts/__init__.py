"""The demo, the benchmarks and the papers' tables: thin callers of the library."""
