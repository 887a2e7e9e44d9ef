"""Our convolution and max pooling in place of lax's, so that users' own Flax networks gain from them too."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxattack.core.convolution import convolve_p
from jaxattack.core.graph import Operation
from jaxattack.core.pooling import max_pool
from jaxattack.core.windows import Geometry

CHANNELS_LAST = (0, 3, 1, 2), (3, 2, 0, 1), (0, 3, 1, 2)  # NHWC, HWIO and NHWC, as lax spells them


def fastest_form(operation: Operation) -> Callable[..., Any]:
    """A function with the operation's result, up to rounding. Only float32 NHWC maps have a faster one."""
    params, values = operation.params, (*operation.inputs, *operation.outputs)
    if not all(len(value.shape) == 4 and value.dtype == np.float32 for value in values):
        return operation
    if operation.name == convolve_p.name:
        if params["dimension_numbers"] == CHANNELS_LAST and params["batch_group_count"] == 1:
            return functools.partial(convolve_p.bind, **params)
    elif operation.name == "reduce_window_max":
        window, strides, padding = params["window_dimensions"], params["window_strides"], params["padding"]
        spatial = window[::3] == strides[::3] == (1, 1) and padding[::3] == ((0, 0), (0, 0))
        plain = {*params["base_dilation"], *params["window_dilation"]} == {1}
        if (
            spatial
            and plain
            and all(0 <= margin < size for size, pair in zip(window, padding) for margin in pair)
        ):
            return functools.partial(
                max_pool, window=window[1:3], geometry=Geometry(strides[1:3], padding[1:3])
            )
    return operation
