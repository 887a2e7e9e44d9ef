"""Training of the papers' networks."""
