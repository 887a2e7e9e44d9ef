import jax
import pytest


@pytest.fixture(autouse=True)
def quick_compilation():
    """These networks are tiny, so nearly all their time would go to optimising their code."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
