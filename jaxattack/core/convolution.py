"""The convolution that the Flax networks and imported ONNX models share.

XLA's CPU convolution is up to a hundred times slower than usual when it is depthwise, on a map smaller than
its kernel, and inside a loop on any layout but NHWC/HWIO, such as those that automatic differentiation emits.
So `convolve` is a primitive of its own. It has the name and the parameters of `lax.conv_general_dilated`, so
whatever reads a jaxpr sees that one operation. It differs in two rules: its transpose is another NHWC
convolution, and on CPU it is lowered to the fastest method for its shapes.
"""

import functools
from typing import Any

import jax
from jax import Array, lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jaxattack.core.cpu_convolution import fastest_on_cpu, kernel_gradient_on_cpu, swapped_on_cpu
from jaxattack.core.windows import Geometry, Pair, dilated, direct

convolve_p = core.Primitive(lax.conv_general_dilated_p.name)


def convolve(images: Array, kernel: Array, geometry: Geometry, precision: Any = None) -> Array:
    """A two-dimensional convolution layer that avoids XLA's slow cases on CPU.

    Args:
        images: (N, H, W, C).
        kernel: (rows, columns, C / groups, outputs). It is not flipped.
        geometry: strides, padding, dilations and groups. A new one compiles again.
        precision: of the products, in derivatives too. By default that of an enclosing
            `jax.default_matmul_precision`, else full float32 on every device.

    Returns:
        Feature maps (N, H', W', outputs). They can be differentiated to any order, in either mode.

    >>> import jax.numpy as jnp, jaxattack as ja
    >>> ja.convolve(jnp.ones((1, 8, 8, 3)), jnp.ones((3, 3, 3, 16)), ja.Geometry(strides=(2, 2))).shape
    (1, 3, 3, 16)
    """
    return _convolve(images, kernel, geometry, precision, "HWIO")


def convolve_transposed(
    cotangent: Array, kernel: Array, geometry: Geometry, size: Pair, precision: Any = None
) -> Array:
    """The transpose of `convolve` on maps of `size` = (H, W): from (N, H', W', outputs) to (N, H, W, C)."""
    rows, columns, inputs, _ = kernel.shape
    grouped = kernel[::-1, ::-1].reshape(rows, columns, inputs, geometry.groups, -1)
    mirrored = grouped.swapaxes(2, 3).reshape(rows, columns, geometry.groups * inputs, -1)

    def padding(axis: int) -> Pair:
        reach = dilated(kernel.shape[axis], geometry.kernel_dilation[axis])
        wanted = dilated(size[axis], geometry.input_dilation[axis])
        given = dilated(cotangent.shape[1 + axis], geometry.strides[axis])
        before = reach - 1 - geometry.padding[axis][0]
        return before, wanted + reach - 1 - given - before

    reverse = geometry._replace(
        strides=geometry.input_dilation, input_dilation=geometry.strides, padding=(padding(0), padding(1))
    )
    return _convolve(cotangent, mirrored, reverse, precision, "HWOI")


@jax.jit(static_argnums=(2, 3, 4))
def _convolve(images: Array, kernel: Array, geometry: Geometry, precision: Any, layout: str) -> Array:
    precision = precision or jax.config.values["jax_default_matmul_precision"] or "highest"
    # lax checks the arguments, spells the parameters, and under `shard_map` casts the operands.
    plain = jax.make_jaxpr(lambda x, k: direct(x, k, geometry, precision, layout))(images, kernel).jaxpr
    *casts, last = plain.eqns
    ours = plain.replace(eqns=[*casts, last.replace(primitive=convolve_p)])
    return jax.core.eval_jaxpr(ours, (), images, kernel)[0]


def geometry_of(params: dict[str, Any]) -> Geometry:
    """From the parameters of a convolution's equation."""
    names = "window_strides", "padding", "lhs_dilation", "rhs_dilation", "feature_group_count"
    return Geometry(*(params[name] for name in names))


def _is_swapped(params: dict[str, Any]) -> bool:
    """Whether the kernel is HWOI."""
    return bool(params["dimension_numbers"].rhs_spec[0] == 2)


def _plain(images: Array, kernel: Array, **params: Any) -> Array:
    return lax.conv_general_dilated_p.bind(images, kernel, **params)


def _on_cpu(images: Array, kernel: Array, **params: Any) -> Array:
    return (swapped_on_cpu if _is_swapped(params) else fastest_on_cpu)(images, kernel, geometry_of(params))


def _transpose_to_images(cotangent: Array, images: Any, kernel: Array, **params: Any) -> Array:
    size, kernel = images.aval.shape[1:3], kernel.swapaxes(2, 3) if _is_swapped(params) else kernel
    return convolve_transposed(cotangent, kernel, geometry_of(params), size, params["precision"])


def _transpose_to_kernel(cotangent: Array, images: Array, kernel: Any, **params: Any) -> Array:
    def on_cpu() -> Array:
        shape = kernel.aval.shape
        if not _is_swapped(params):
            return kernel_gradient_on_cpu(images, cotangent, shape, geometry_of(params))
        return kernel_gradient_on_cpu(
            images, cotangent, (*shape[:2], *shape[:1:-1]), geometry_of(params)
        ).swapaxes(2, 3)

    def plain() -> Array:
        return jax.linear_transpose(functools.partial(_plain, images, **params), kernel.aval)(cotangent)[0]

    return lax.platform_dependent(cpu=on_cpu, default=plain)


def _batched(_: Any, operands: Any, axes: Any, **params: Any) -> tuple[Array, int | None]:
    images, kernel = operands
    if axes[1] is not None:
        return jax.vmap(lambda x, k: _plain(x, k, **params), tuple(axes))(images, kernel), 0
    if axes[0] is None:
        return convolve_p.bind(images, kernel, **params), None
    # The lanes join the batch, so that the method is chosen for the work there really is.
    images = jax.numpy.moveaxis(images, axes[0], 0)
    joined = convolve_p.bind(lax.collapse(images, 0, 2), kernel, **params)
    return joined.reshape(*images.shape[:2], *joined.shape[1:]), 0


convolve_p.def_impl(_plain)
convolve_p.def_effectful_abstract_eval(lax.conv_general_dilated_p.abstract_eval)
ad.defbilinear(convolve_p, _transpose_to_images, _transpose_to_kernel)
batching.fancy_primitive_batchers[convolve_p] = _batched
mlir.register_lowering(convolve_p, mlir.lower_fun(_plain, multiple_results=False))
mlir.register_lowering(convolve_p, mlir.lower_fun(_on_cpu, multiple_results=False), platform="cpu")
