"""What every layer builds on: models, norms, the jaxpr reader and convolution."""
