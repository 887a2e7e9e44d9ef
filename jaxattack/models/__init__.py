"""Models: the wrappers that attacks and bounds see, the networks, and their files."""
