"""Benchmark cases: each `case_*` function of a module here yields `Row`s. `python -m scripts.benchmark` runs them."""
