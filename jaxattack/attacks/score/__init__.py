"""Attacks that see only scores: `init`, `ask` and `tell`."""
