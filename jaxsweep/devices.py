"""Batches spread over devices, and the memory that they may take."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

Devices = tuple[Any, ...] | None
"""The devices to spread over, as a static argument; None leaves the work on the default device."""

AXIS = "lanes"
CPU_BYTES = 2**28


def spread(function: Callable[[Any, Any], Any], devices: Devices) -> Callable[[Any, Any], Any]:
    """Run `function(batch, common)` on a slice of the batch on each device, with no collectives.

    The batch and the result are pytrees with one leading axis. Call it under `jit`.
    """
    if devices is None or len(devices) == 1:
        return function
    specs = PartitionSpec(AXIS), PartitionSpec()
    sharded = jax.shard_map(
        function, mesh=_mesh(devices), in_specs=specs, out_specs=specs[0], check_vma=False
    )

    def padded(batch: Any, common: Any) -> Any:
        size = len(jax.tree.leaves(batch)[0])
        if size % len(devices) == 0:
            return sharded(batch, common)
        rows = jnp.arange(round_up(size, len(devices))).clip(max=size - 1)
        result = sharded(jax.tree.map(lambda leaf: leaf[rows], batch), common)
        return jax.tree.map(lambda leaf: leaf[:size], result)

    return padded


def replicate(tree: Any, devices: Devices) -> Any:
    """Put a copy on each device once, so that later calls move nothing."""
    if devices is None or len(devices) == 1:
        return jax.device_put(tree)
    return jax.device_put(tree, NamedSharding(_mesh(devices), PartitionSpec()))


def working_bytes(devices: Devices) -> int:
    """What one batch may take on all the devices together: a quarter of an accelerator, less on a CPU."""
    return sum(
        CPU_BYTES if device.platform == "cpu" else device.memory_stats()["bytes_limit"] // 4
        for device in devices or jax.local_devices()[:1]
    )


def intermediate_sizes(jaxpr: Any) -> Iterator[int]:
    """The number of elements in each array that a traced function computes, inner functions included."""
    for equation in jaxpr.eqns:
        yield from (getattr(result.aval, "size", 0) for result in equation.outvars)
        for parameter in equation.params.values():
            for inner in parameter if isinstance(parameter, tuple) else [parameter]:
                if hasattr(inner, "eqns"):
                    yield from intermediate_sizes(inner)


def round_up(size: int, multiple: int) -> int:
    return math.ceil(size / multiple) * multiple


def even_size(total: int, most: int) -> int:
    """The size that cuts `total` into as few pieces of at most `most` as can be, and those equal."""
    return math.ceil(total / math.ceil(total / max(most, 1)))


def _mesh(devices: Sequence[Any]) -> Mesh:
    # Mesh has automatic axes; the explicit ones of jax.make_mesh break a vmapped while_loop.
    return Mesh(np.array(devices), (AXIS,))
