"""The primitives that have a rule, and the parameters for which each rule is right.

A parameter that is not listed is refused, so that a new version of jax can't make a rule wrong in silence.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxattack.bounds.nodes import UnsupportedOperation
from jaxattack.core.graph import Operation

_WINDOW = "window_dimensions window_strides padding base_dilation window_dilation"
_INDEXED = "dimension_numbers indices_are_sorted unique_indices mode"
_PRODUCT = "dimension_numbers precision preferred_element_type"
_WITHOUT_PARAMETERS = (
    "abs add add_any and clamp copy copy_p div dynamic_update_slice ge gt le lt max min neg not or select_n "
    "sign stop_gradient sub"
)
PARAMETERS = dict.fromkeys(_WITHOUT_PARAMETERS.split(), "") | {
    "broadcast_in_dim": "shape broadcast_dimensions",
    "concatenate": "dimension",
    "conv_general_dilated": f"{_PRODUCT} window_strides padding lhs_dilation rhs_dilation "
    "feature_group_count batch_group_count",
    "convert_element_type": "new_dtype weak_type",
    "dot_general": _PRODUCT,
    "dynamic_slice": "slice_sizes",
    "exp": "accuracy",  # this and integer_pow only as parts of a sigmoid
    "gather": f"{_INDEXED} slice_sizes fill_value",
    "integer_pow": "y",
    "logistic": "accuracy",
    "mul": "out_dtype",
    "name": "name",
    "pad": "padding_config",
    "reduce_max": "axes",
    "reduce_min": "axes",
    "reduce_sum": "axes",
    "reduce_window_max": _WINDOW,
    "reduce_window_min": _WINDOW,
    "reduce_window_sum": _WINDOW,
    "reshape": "new_sizes dimensions",
    "rev": "dimensions",
    "scatter": f"{_INDEXED} update_jaxpr update_consts",
    "scatter-add": f"{_INDEXED} update_jaxpr update_consts",
    "sharding_constraint": "layout context_mesh unconstrained_dims",
    "slice": "start_indices limit_indices strides",
    "split": "sizes axis",
    "squeeze": "dimensions",
    "stack": "axis",
    "tanh": "accuracy",
    "tile": "reps",
    "transpose": "permutation",
    "unstack": "axis",
}
_PLACEMENT = ("sharding", "out_sharding")  # these say where a result lies, not what it is
_FULL_PRECISION = (
    (lax.Precision.HIGHEST, lax.Precision.HIGHEST),
    lax.DotAlgorithmPreset.F32_F32_F32,
    lax.DotAlgorithmPreset.F64_F64_F64,
)
_ACCEPTS: dict[str, Callable[[Any], bool]] = {
    "accuracy": lambda accuracy: accuracy is None,
    "mode": lambda mode: mode.name in ("CLIP", "FILL_OR_DROP", "PROMISE_IN_BOUNDS"),
    # Only a CPU's default is full float32.
    "precision": lambda p: p in _FULL_PRECISION or (p is None and jax.default_backend() == "cpu"),
}


def check_parameters(operation: Operation) -> None:
    """Raise `UnsupportedOperation` unless the operation has a rule that knows all its parameters."""
    if operation.name not in PARAMETERS:
        raise UnsupportedOperation(operation.name)
    for key, setting in operation.params.items():
        if key not in (*PARAMETERS[operation.name].split(), *_PLACEMENT):
            detail = f"with the parameter {key!r} of jax {jax.__version__}"
            raise UnsupportedOperation(operation.name, detail)
        if key in _ACCEPTS and not _ACCEPTS[key](setting):
            advice = ": leave that out, so that it runs in full float32" * (key != "mode")
            raise UnsupportedOperation(operation.name, f"with {key}={setting}{advice}")


def check_dtypes(operation: Operation) -> None:
    """Raise `UnsupportedOperation` for a result that depends on the input and is rounded below float32."""
    for value in operation.outputs:
        if value.varies and value.dtype not in (jnp.float32, jnp.float64, jnp.bool_):
            advice = ": run the model in float32" * jnp.issubdtype(value.dtype, jnp.floating)
            raise UnsupportedOperation(operation.name, f"in {value.dtype}{advice}")
