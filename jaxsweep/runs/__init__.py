"""Grids of runs: their chunks, folders and summaries."""
