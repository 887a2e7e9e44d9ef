"""Benchmark cases: each `case_*` function of a module here yields `Row`s."""
