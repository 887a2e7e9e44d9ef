"""A network's scores for an image with one patch changed, computing only what the patch can reach.

This is incremental inference, as in Krypton (Nakandala, Kumar and Papakonstantinou, 2019). The clean image's
feature maps are kept. A window of fixed size and traced position is carried through each local operation: it
grows by a kernel's reach and shrinks with a stride. Where no rule applies, the plain pass takes over.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxattack.core.graph import Operation, Value, trace

ELEMENTWISE = (
    *("abs", "add", "add_any", "and", "ceil", "clamp", "convert_element_type", "copy", "copy_p", "div", "eq"),
    *("erf", "erfc", "exp", "expm1", "floor", "ge", "gt", "integer_pow", "is_finite", "le", "log", "log1p"),
    *("logistic", "lt", "max", "min", "mul", "ne", "neg", "not", "or", "pow", "round", "rsqrt", "select_n"),
    *("sign", "sqrt", "square", "stop_gradient", "sub", "tanh"),
)
REDUCTIONS = "reduce_max", "reduce_sum"
POOLING_FILL = {"reduce_window_max": -np.inf, "reduce_window_min": np.inf, "reduce_window_sum": 0}
LARGEST_WINDOW = 0.7  # of a map's area: cutting out a larger one costs more than it saves


class Span(NamedTuple):
    """What a patch changes along one axis of a map, tabulated for each place of the patch on that axis."""

    low: np.ndarray
    high: np.ndarray  # one past the last
    length: int  # of the axis

    @property
    def size(self) -> int:
        return max(int((self.high - self.low).max()), 1)

    @property
    def starts(self) -> np.ndarray:
        """Where a window of `size` that holds the change begins, inside the map."""
        return np.minimum(self.low, self.length - self.size)


class Window(NamedTuple):
    axis: int  # of the rows; the columns follow it
    spans: tuple[Span, ...]


class Slide(NamedTuple):
    """Along one axis, output i reads the `reach` inputs from i · `stride` − `before`."""

    reach: int = 1
    stride: int = 1
    before: int = 0

    def forward(self, span: Span, length: int) -> Span:
        low = -((self.reach - 1 - self.before - span.low) // self.stride)
        high = (span.high - 1 + self.before) // self.stride + 1
        return Span(low.clip(0, length), high.clip(0, length), length)

    def backward(self, span: Span) -> tuple[np.ndarray, int]:
        """The starts and the size of the region that the window of `span` reads."""
        return span.starts * self.stride - self.before, (span.size - 1) * self.stride + self.reach


class Local(NamedTuple):
    """How a window of an operation's output follows from regions of its inputs."""

    compute: Callable[..., Array]
    maps: Sequence[Value]  # cut to the region, and passed first
    whole: Sequence[Value] = ()  # constants, such as a kernel, passed after them
    slides: Sequence[Slide] = (Slide(), Slide())
    fill: float = 0  # outside the map
    axis: int | None = None  # of the output's rows, if they move


class IncrementalPass:
    """`function` of a batch of one image of `shape` (H, W, C), for patches of `block` (rows, columns)."""

    def __init__(
        self, function: Callable[[Array], Array], shape: tuple[int, ...], block: Sequence[int]
    ) -> None:
        self.graph = graph = trace(function, jnp.zeros((1, *shape), jnp.float32), inline_all=True)
        places = [np.arange(length - side + 1) for length, side in zip(shape[:2], block)]
        self.windows = {
            graph.argument: Window(1, tuple(map(Span, places, map(np.add, places, block), shape)))
        }
        self.locals: dict[Value, Local] = {}
        self.operations = [each for each in graph.needed_for([graph.output]) if each.outputs[0].varies]
        for operation in self.operations:
            self._plan(operation)
        # What the windows don't give is computed whole, from whole inputs.
        whole, self.plain = {graph.output}, list[Operation]()
        for operation in reversed(self.operations):
            if whole.intersection(operation.outputs) and operation.outputs[0] not in self.windows:
                whole.update(operation.inputs)
                self.plain.insert(0, operation)
        self.pasted = [value for value in self.windows if value in whole]
        read = {
            value for made, local in self.locals.items() for value in local.maps if self._differs(value, made)
        }
        self.kept = [value for value in self.windows if value in read or value in whole]

    @property
    def share(self) -> float:
        """The share of the plain pass's multiplications that is left."""
        costs = np.array(
            [(_products(each), self._area(each.outputs[0])) for each in self.operations]
        ).reshape(-1, 2)
        return float(costs.prod(1).sum() / costs[:, 0].sum()) if costs[:, 0].any() else 1.0

    def clean_maps(self, image: Array) -> list[Array]:
        """What `__call__` needs of the clean image (H, W, C)."""
        arrays = self.graph.constants(self.graph.output) | {self.graph.argument: image[None]}
        _run([each for each in self.graph.needed_for(self.kept) if each.outputs[0].varies], arrays)
        return [arrays[value] for value in self.kept]

    def __call__(self, clean_maps: list[Array], corners: Array, patches: Array) -> Array:
        """The outputs (n, ...) with each of `patches` (n, rows, columns, C) at its top left pixel (n, 2)."""
        clean = dict(zip(self.kept, clean_maps, strict=True))
        constants = self.graph.constants(self.graph.output)
        return jax.vmap(functools.partial(self._one, constants, clean))(corners, patches)[:, 0]

    def _plan(self, operation: Operation) -> None:
        made, varying = operation.outputs[0], [value for value in operation.inputs if value.varies]
        tiled = operation.name in REDUCTIONS and varying[0].made_by == "reshape"
        source = varying[0].operands[0] if tiled else varying[0]
        if source not in self.windows or not (local := _rule(operation, axis := self.windows[source].axis)):
            return
        windows = [self.windows.get(value) for value in local.maps if value.varies]
        if any(value.varies for value in local.whole) or any(
            not each or each.axis != axis for each in windows
        ):
            return
        axis = axis if local.axis is None else local.axis
        spans = []
        for side, slide in enumerate(local.slides):
            reached = [slide.forward(each.spans[side], made.shape[axis + side]) for each in windows if each]
            lows, highs, lengths = zip(*reached)
            spans.append(Span(np.min(lows, 0), np.max(highs, 0), lengths[0]))
        if math.prod(span.size / span.length for span in spans) <= LARGEST_WINDOW:
            self.windows[made], self.locals[made] = Window(axis, tuple(spans)), local

    def _area(self, value: Value) -> float:
        return math.prod(span.size / span.length for span in self.windows.get(value, Window(0, ())).spans)

    def _regions(self, made: Value) -> list[tuple[np.ndarray, int]]:
        return [
            slide.backward(span) for slide, span in zip(self.locals[made].slides, self.windows[made].spans)
        ]

    def _differs(self, value: Value, made: Value) -> bool:
        """Whether `made` reads other parts of `value` than just its window."""
        return not value.varies or any(
            size != span.size or (starts != span.starts).any()
            for (starts, size), span in zip(self._regions(made), self.windows[value].spans)
        )

    def _one(
        self, constants: dict[Value, Any], clean: dict[Value, Any], corner: Array, patch: Array
    ) -> Array:
        parts = {self.graph.argument: patch[None]}

        def start(starts: np.ndarray, side: int) -> Array:
            return jnp.asarray(starts, jnp.int32).at[corner[side]].get(mode="promise_in_bounds")

        def read(value: Value, axis: int, places: list[Array], fill: float) -> Array:
            """The value on these rows and columns: its window, the clean map around it, then `fill`."""
            if not value.varies:
                return _cut(jnp.asarray(constants[value]), axis, places, jnp.asarray(fill, value.dtype))
            around = _cut(clean[value], axis, places, jnp.asarray(fill, value.dtype))
            spans = enumerate(self.windows[value].spans)
            return _cut(
                parts[value], axis, [places[side] - start(span.starts, side) for side, span in spans], around
            )

        for made, local in self.locals.items():
            axis = next(self.windows[value].axis for value in local.maps if value.varies)
            places = [
                start(starts, side) + np.arange(size)
                for side, (starts, size) in enumerate(self._regions(made))
            ]
            regions = (
                read(value, axis, places, local.fill) if self._differs(value, made) else parts[value]
                for value in local.maps
            )
            parts[made] = local.compute(*regions, *(constants[value] for value in local.whole))
        arrays = dict(constants)
        for value in self.pasted:
            axis, spans = self.windows[value]
            arrays[value] = read(value, axis, [jnp.arange(span.length) for span in spans], 0)
        return _run(self.plain, arrays)[self.graph.output]


def _cut(array: Array, axis: int, places: list[Array], outside: Array) -> Array:
    """The array at these rows and columns, and `outside` where they are not its own."""
    rows, columns = places[0][:, None], places[1][None, :]
    height, width = array.shape[axis : axis + 2]
    inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    flat = jax.lax.collapse(array, axis, axis + 2)
    found = jnp.take(flat, rows * width + columns, axis, mode="clip")
    return jnp.where(jnp.expand_dims(inside, (*range(axis), *range(axis + 2, array.ndim))), found, outside)


def _run(operations: list[Operation], arrays: dict[Value, Any]) -> dict[Value, Any]:
    for operation in operations:
        results = operation(*(arrays[value] for value in operation.inputs))
        arrays.update(zip(operation.outputs, results if operation.primitive.multiple_results else [results]))
    return arrays


def _products(operation: Operation) -> int:
    if operation.name == "conv_general_dilated":
        kernel, outputs = operation.inputs[1].shape, operation.params["dimension_numbers"].rhs_spec[0]
        return math.prod(operation.outputs[0].shape) * math.prod(kernel) // kernel[outputs]
    if operation.name == "dot_general":
        summed = [operation.inputs[0].shape[axis] for axis in operation.params["dimension_numbers"][0][0]]
        return math.prod(operation.outputs[0].shape) * math.prod(summed)
    return 0


def _rule(operation: Operation, axis: int) -> Local | None:
    """The rule for an operation on maps whose rows are `axis`, or None if it is not local."""
    name, params, inputs, sides = operation.name, operation.params, operation.inputs, (axis, axis + 1)

    def on_sides(values: Sequence[Any], new: Sequence[Any]) -> tuple[Any, ...]:
        return (*values[:axis], *new, *values[axis + 2 :])

    if name in ELEMENTWISE or (name == "concatenate" and params["dimension"] not in sides):
        return _pointwise(operation, axis)
    if name == "rev" and {*params["dimensions"]}.isdisjoint(sides):
        return Local(operation, inputs)
    if name == "transpose":
        rows, columns = map(params["permutation"].index, sides)
        return Local(operation, inputs, axis=rows) if columns == rows + 1 else None
    if name == "conv_general_dilated":
        given, kernel, made = params["dimension_numbers"]
        if given[2:] != sides or made[3] != made[2] + 1 or max(params["lhs_dilation"]) > 1:
            return None
        taps = [inputs[1].shape[at] for at in kernel[2:]]
        slides = _slides(taps, params["rhs_dilation"], params["window_strides"], params["padding"])
        return Local(
            functools.partial(operation, padding=((0, 0),) * 2), inputs[:1], inputs[1:], slides, axis=made[2]
        )
    if name in POOLING_FILL and max(params["base_dilation"]) == 1 and inputs[0].dtype.kind == "f":
        names = "window_dimensions", "window_dilation", "window_strides", "padding"
        slides = _slides(*(params[each][axis : axis + 2] for each in names))
        compute = functools.partial(operation, padding=on_sides(params["padding"], [(0, 0)] * 2))
        return Local(compute, inputs, (), slides, POOLING_FILL[name])
    if name == "slice":
        starts, limits, strides = params["start_indices"], params["limit_indices"], params["strides"]

        def sliced(region: Array) -> Array:
            ends = on_sides(limits, region.shape[axis : axis + 2])
            return operation(region, start_indices=on_sides(starts, (0, 0)), limit_indices=ends)

        return Local(
            sliced, inputs, (), [Slide(1, strides[at] if strides else 1, -starts[at]) for at in sides]
        )
    if name == "pad" and (fill := inputs[1].literal()) is not None:
        margins = params["padding_config"]
        compute = functools.partial(operation, padding_config=on_sides(margins, [(0, 0, 0)] * 2))
        slides = [Slide(before=margins[at][0]) for at in sides]
        return (
            None
            if any(margins[at][2] for at in sides)
            else Local(compute, inputs[:1], inputs[1:], slides, fill)
        )
    if name in REDUCTIONS and params["axes"] == (axis + 1, axis + 3):
        return _tiled(operation, axis)
    return None


def _slides(taps: Any, dilations: Any, strides: Any, padding: Any) -> list[Slide]:
    return [
        Slide((count - 1) * dilation + 1, stride, before)
        for count, dilation, stride, (before, _) in zip(taps, dilations, strides, padding)
    ]


def _pointwise(operation: Operation, axis: int) -> Local | None:
    """Inputs that are the same at every pixel, such as a bias, are passed whole."""
    area = operation.outputs[0].shape[axis : axis + 2]
    maps = [value for value in operation.inputs if value.shape[axis : axis + 2] == area]
    whole = [value for value in operation.inputs if value not in maps]
    if any(math.prod(value.shape[axis : axis + 2]) > 1 for value in whole):
        return None
    return Local(
        lambda *arrays: operation(*map(dict(zip(maps + whole, arrays)).get, operation.inputs)), maps, whole
    )


def _tiled(operation: Operation, axis: int) -> Local | None:
    """Pooling over disjoint tiles, written as a reshape and a reduction."""
    tiles = operation.inputs[0]
    if not tiles.source or tiles.made_by != "reshape" or not tiles.source.only_reshapes():
        return None
    before, (down, rows, across, columns), after = (
        tiles.shape[:axis],
        tiles.shape[axis : axis + 4],
        tiles.shape[axis + 4 :],
    )
    if tiles.operands[0].shape != (*before, down * rows, across * columns, *after):
        return None

    def compute(region: Array) -> Array:
        height, width = region.shape[axis : axis + 2]
        return operation(region.reshape(*before, height // rows, rows, width // columns, columns, *after))

    return Local(compute, tiles.operands[:1], (), [Slide(rows, rows), Slide(columns, columns)])
