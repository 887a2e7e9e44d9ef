"""Proved bounds on the spectral norms of dense layers and convolutions."""

import jax.numpy as jnp
from jax import Array, lax

from jaxattack.bounds.linear import Convolution

ROUNDING = 1.001  # covers the float32 error of a Gram matrix and of its factorisation


def squared_norm(matrix: Array, estimate: Array) -> Array:
    """An upper bound of σ_max², which a Cholesky factorisation of σ²·I - MᵀM confirms.

    Power iteration only ever underestimates, so the `estimate` is raised until that succeeds.
    """
    gram = matrix @ matrix.T if len(matrix) <= matrix.shape[1] else matrix.T @ matrix
    vector = jnp.diagonal(gram)
    certain, identity = vector.sum(), jnp.eye(len(gram), dtype=gram.dtype)

    def attempt(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        value, step, _ = state
        value = jnp.fmin(value * (1 + step), certain)
        factor = lax.linalg.cholesky(identity - gram / value, symmetrize_input=False)
        return value, 2 * step, (jnp.diagonal(factor) > 0).all() | ~(value < certain)

    start = jnp.fmax(estimate, vector.max()), jnp.asarray(0.01, gram.dtype), ~(vector.max() > 0)
    value, _, _ = lax.while_loop(lambda state: ~state[2], attempt, start)
    return ROUNDING * jnp.where(vector.max() > 0, value, certain) + len(gram) * jnp.finfo(gram.dtype).tiny


def convolution_squared_norm(layer: Convolution) -> Array:
    """σ_max² of the circular convolution on a map that holds the padded one, which is at least the layer's.

    The Fourier transform splits that into one small matrix a frequency; a stride folds frequencies together.
    Groups are treated as if they all read the same channels, which can only raise the norm.
    """
    strides, padding, input_dilation, kernel_dilation, _ = layer.geometry
    kernel = lax.pad(
        layer.weights, jnp.zeros((), layer.weights.dtype), [(0, 0, d - 1) for d in (*kernel_dilation, 1, 1)]
    )
    counts = [
        -(-((size - 1) * gap + 1 + max(before, 0) + max(after, 0)) // stride)
        for size, gap, (before, after), stride in zip(layer.area, input_dilation, padding, strides)
    ]
    spectrum = jnp.fft.fft2(kernel, [count * stride for count, stride in zip(counts, strides)], axes=(0, 1))
    folded = spectrum.reshape(strides[0], counts[0], strides[1], counts[1], *kernel.shape[2:])
    matrices = folded.transpose(1, 3, 0, 2, 4, 5).reshape(counts[0] * counts[1], -1, kernel.shape[3])
    matrices = matrices if matrices.shape[1] <= matrices.shape[2] else matrices.mT
    largest = jnp.linalg.eigvalsh(matrices @ matrices.conj().mT).max()
    return ROUNDING * largest / (strides[0] * strides[1])
