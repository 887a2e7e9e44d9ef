"""Attacks that follow the model's gradient: `init` and `step`."""
