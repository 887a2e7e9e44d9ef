"""The parts that MSQ-MODE and its four baselines are assembled from."""
