"""What differs between devices, as one plan; and batches spread over devices within their memory."""

import contextlib
import dataclasses
import math
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

Devices = tuple[Any, ...] | None
"""The devices to spread over, as a static argument; None leaves the work on the default device."""

AXIS = "lanes"
CPU_BYTES = 2**28  # a CPU gains nothing from larger batches, and shares its memory with everything else
UNKNOWN_BYTES = 2**33  # taken for an accelerator that doesn't report its memory: the smallest in common use
MEMORY_SHARE = 4  # a batch gets a quarter: a second is in flight, and the allocator fragments
LAPACK = {"cholesky", "triangular_solve", "tridiagonal_solve", "lu", "qr", "geqrf", "svd", "eig", "eigh"}

_overrides: list[dict[str, Any]] = []


@dataclasses.dataclass(frozen=True)
class DevicePlan:
    """How to keep the devices at hand busy. Drivers read this, and never ask for the backend."""

    accelerator: bool  # whether wide batches and long compiled calls pay
    memory: int  # bytes that one batch may take on each device
    cache: int | None  # bytes of a batch's largest array, beyond which it only gets slower; None for no limit
    streams: int  # calls in flight on each device, each from a thread of its own
    steps_per_call: int  # the fewest steps or generations between two transfers to the host
    search_precision: str  # of matrix products while searching; verdicts always take "highest"
    flops: float  # rough floating-point operations a second on each device, for estimates of time


def device_plan(devices: Devices = None) -> DevicePlan:
    """The plan for these devices, or for the default one."""
    first, *others = devices or jax.local_devices()[:1]
    changes = _overrides[-1] if _overrides else {}
    on_cpu = first.platform == "cpu"
    limit = None if on_cpu else (first.memory_stats() or {}).get("bytes_limit", UNKNOWN_BYTES)
    memory = limit // MEMORY_SHARE if limit else CPU_BYTES
    if changes.get("accelerator", not on_cpu):
        plan = DevicePlan(
            accelerator=True,
            memory=memory,
            cache=None,
            streams=1,
            steps_per_call=32,
            search_precision="default",
            flops=1e13,
        )
    else:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        streams = max(cores // (1 + len(others)), 1)
        plan = DevicePlan(
            accelerator=False,
            memory=memory,
            cache=2**20,
            streams=streams,
            steps_per_call=1,
            search_precision="highest",
            flops=2.5e10 * streams,
        )
    return dataclasses.replace(plan, **changes)


@contextlib.contextmanager
def planned(**changes: Any) -> Iterator[None]:
    """Change fields of the plan, in all threads. `accelerator=True` runs an accelerator's plan on a CPU."""
    _overrides.append(changes)
    try:
        yield
    finally:
        _overrides.pop()


def fitting_size(lower: Callable[[int], Any], size: int, devices: Devices = None) -> int:
    """The largest of `size`, its half, its quarter and so on whose program fits the plan's memory.

    Args:
        lower: from a batch size to the lowered program, as `jax.jit(f).lower(...)` gives it.
    """
    budget = device_plan(devices).memory
    while size > 1:
        try:
            used = lower(size).compile().memory_analysis()  # on each device; None where it is not known
            needed = used.temp_size_in_bytes + used.output_size_in_bytes if used else 0
        except jax.errors.JaxRuntimeError as error:  # autotuning runs the kernels
            if not out_of_memory(error):
                raise
            needed = 2 * budget
        if needed <= budget:
            break
        size = max(size >> math.ceil(math.log2(needed / budget)), 1)
    return size


def out_of_memory(error: BaseException) -> bool:
    """Whether a device ran out of memory, so that a smaller batch may work."""
    return isinstance(error, jax.errors.JaxRuntimeError) and "RESOURCE_EXHAUSTED" in str(error)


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
    return device_plan(devices).memory * len(devices or [None])


def equations(jaxpr: Any) -> Iterator[Any]:
    """Each equation of a traced function, those of inner functions included."""
    for equation in jaxpr.eqns:
        yield equation
        for parameter in equation.params.values():
            for inner in parameter if isinstance(parameter, tuple) else [parameter]:
                if hasattr(inner, "eqns"):
                    yield from equations(inner)


def blocks_threads(jaxpr: Any) -> bool:
    """Whether a traced function must not run on several streams of a CPU at once.

    An FFT, a batch of LAPACK calls or a callback holds a thread of XLA's pool while it waits for others.
    With one such call on each of its threads, none ever ends.
    """
    return any(
        "callback" in (name := each.primitive.name)
        or name == "fft"
        or (name in LAPACK and math.prod(each.invars[0].aval.shape[:-2]) > 1)
        for each in equations(jaxpr)
    )


def intermediate_sizes(jaxpr: Any) -> Iterator[int]:
    """The number of elements in each array that a traced function computes, inner functions included."""
    return (getattr(result.aval, "size", 0) for each in equations(jaxpr) for result in each.outvars)


def round_up(size: int, multiple: int) -> int:
    return math.ceil(size / multiple) * multiple


def even_size(total: int, most: int) -> int:
    """The size that cuts `total` into as few pieces of at most `most` as can be, and those equal."""
    return math.ceil(total / math.ceil(total / max(most, 1)))


def _mesh(devices: Sequence[Any]) -> Mesh:
    # Mesh has automatic axes; the explicit ones of jax.make_mesh break a vmapped while_loop.
    return Mesh(np.array(devices), (AXIS,))
