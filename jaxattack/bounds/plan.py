"""How much work a network's bounds may take, and in what pieces."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import Array, lax

from jaxattack.bounds.network import Network
from jaxsweep.devices import device_plan, working_bytes
from jaxsweep.errors import InputError

METHODS = ("ibp", "crown", "tight", "complete")  # the last is a search, which only `certify` offers
INNER = ("auto", "backward", "forward", "interval")
BACKWARD_WORK = 1e11  # floating-point operations, for one backward pass from every neuron
BACKWARD_DEPTH = 24  # activations; the code to compile grows with their square
FORWARD_WORK = 4e12  # for one forward pass from every input
CACHED_FLOATS = 2**18  # 1 MiB, a core's second-level cache

State = TypeVar("State")


@dataclasses.dataclass(frozen=True)
class BoundOptions:
    """What callers choose. Each new combination compiles again."""

    method: str = "crown"
    inner: str = "auto"
    memory: int | None = None  # bytes for the working arrays of one input

    def __post_init__(self) -> None:
        for name, choices in (("method", METHODS[:-1]), ("inner", INNER)):
            if getattr(self, name) not in choices:
                raise InputError(f"{name} must be one of {', '.join(choices)}, not {getattr(self, name)!r}")
        memory = 1 if self.memory is None else self.memory
        if not (isinstance(memory, int | float) and 0 < memory < math.inf):
            raise InputError(f"memory must be a number of bytes above 0, not {self.memory!r}")


@dataclasses.dataclass(frozen=True)
class BoundPlan:
    """How a network is bounded, and at what cost."""

    method: str
    inner: str  # how the inputs of activations are bounded
    rows: int  # vectors that pass through the network together
    row_bytes: int  # what each of them may take
    work: float  # floating-point operations for the inner bounds, roughly
    differentiable: bool

    def repeat(self, count: Array, most: int, body: Callable[[Any, State], State], state: State) -> State:
        """Run the first `count` of at most `most` steps."""
        if not self.differentiable:
            return lax.fori_loop(0, count, body, state)
        step = jax.checkpoint(body)  # or the gradient would keep every chunk's arrays
        return lax.fori_loop(0, most, lambda i, s: lax.cond(i < count, step, lambda _, s: s, i, s), state)


def make_plan(network: Network, options: BoundOptions, *, differentiable: bool = False) -> BoundPlan:
    """The tightest way of bounding hidden layers that the network's size allows, unless one is forced."""
    refined = [node.parents[0] for node in network.activations if not node.stacked]
    work = {
        "backward": sum(end.size * sum(node.work for node in network.ancestors([end])) for end in refined),
        "forward": network.nodes[0].size * sum(node.work for node in network.nodes),
        "interval": 2 * sum(node.work for node in network.nodes),
    }
    inner = "interval" if options.method == "ibp" else options.inner
    if not network.activations:
        inner = "backward" if inner in ("auto", "forward") else inner
    elif inner == "auto":
        affordable = work["backward"] <= max(BACKWARD_WORK, work["forward"])
        inner = "backward" if affordable and len(refined) <= BACKWARD_DEPTH else "forward"
        inner = inner if work[inner] <= FORWARD_WORK else "interval"
    largest = max(node.size for node in network.nodes)
    row_bytes = 4 * (8 * largest + sum(node.size for node in network.activations))
    fitting = max(int(options.memory or working_bytes(None)) // row_bytes, 1)
    fastest = min(max(CACHED_FLOATS // largest, 32), 128) if not device_plan().accelerator else 2048
    rows = 2 ** (min(fitting, fastest).bit_length() - 1)
    return BoundPlan(options.method, inner, rows, row_bytes, work[inner], differentiable)
