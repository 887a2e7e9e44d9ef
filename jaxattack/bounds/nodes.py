"""What a network is made of.

Everything is computed in changes Δ from the values at one point, the centre. Biases then drop out, and a
change of 1e-12 keeps all its digits.
"""

import dataclasses
import math
from collections.abc import Callable

from jax import Array

from jaxsweep.errors import InputError


class UnsupportedOperation(InputError):
    """The function holds an operation for which there is no bound."""

    def __init__(self, name: str, detail: str = "") -> None:
        super().__init__(
            f"no bounds are known for the operation {name!r}{detail and ' '}{detail}; there are bounds for "
            "linear layers, convolutions, pooling, piecewise linear activations, sigmoid and tanh"
        )
        self.operation, self.detail = name, detail

    def __reduce__(self) -> tuple[type, tuple[str, str]]:
        return type(self), (self.operation, self.detail)


@dataclasses.dataclass(eq=False)
class Node:
    """One array that depends on the input. The input itself is a plain `Node`."""

    parents: tuple["Node", ...]
    shape: tuple[int, ...]
    function: Callable[..., Array]  # from the parents' values to its own

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def work(self) -> float:
        """The cost of passing one vector through, in floating-point operations or their worth in traffic."""
        return 20.0 * self.size


Values = dict[Node, Array]
