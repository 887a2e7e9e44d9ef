"""The `onnx` package's own node tests, for every operation that the importer lists."""

import collections
import importlib
import pkgutil
import warnings
from pathlib import Path

import jax
import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.case import node as cases

from jaxattack.models.onnx.program import interpret, split_weights
from jaxattack.models.onnx.reading import Unsupported, read_graph
from jaxattack.models.onnx.tensors import RULES, Maps
from jaxsweep.errors import InputError

LISTED = {name for name in RULES if "." not in name} | {"Constant"}


def standard_cases():
    """Importing a module makes its cases, so only those of the listed operations are imported."""
    names = {name.lower() for name in LISTED} | {"batchnorm", "instancenorm", "rangeop"}
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        for module in pkgutil.iter_modules(cases.__path__):
            if module.name.replace("_", "") in names:
                importlib.import_module(f"{cases.__name__}.{module.name}")
    single = [case for case in cases._NodeTestCases if "_expanded" not in case.name]
    return [case for case in single if case.model.graph.node[0].op_type in LISTED]


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def is_plain(array):
    return array.dtype.kind in "biu" or array.dtype in (np.float16, np.float32, np.float64)


def as_call(case, output):
    """The case as a function of its first input, with the others as weights, and that input."""
    model, inputs = onnx.ModelProto(), [as_array(value) for value in case.data_sets[0][0]]
    model.CopyFrom(case.model)
    traced = (
        bool(inputs)
        and is_plain(inputs[0])
        and model.graph.node[0].op_type not in ("ConstantOfShape", "Range")
    )
    for given, array in list(zip(model.graph.input, inputs))[traced:]:
        model.graph.initializer.append(numpy_helper.from_array(array, given.name))
    if not traced:
        model.graph.input.append(onnx.helper.make_tensor_value_info("unused", onnx.TensorProto.FLOAT, [1]))
    graph, weights = split_weights(read_graph(Path(case.name), output, model))

    def call(first):
        return interpret(graph, weights, Maps(first.transpose(0, 2, 3, 1)) if first.ndim == 4 else first)

    first = inputs[0] if traced else np.float32(0)
    first = first.astype(np.float32) if first.dtype.kind == "f" else first
    jax.eval_shape(call, first)
    return call, first


@pytest.fixture(scope="module")
def outcomes():
    """By operation: (case, result, wanted) of those that ran, and the messages of those refused."""
    calls, refused = [], collections.defaultdict(list)
    for case in standard_cases():
        operation = case.model.graph.node[0].op_type
        if not all(given.type.HasField("tensor_type") for given in case.model.graph.input):
            continue  # sequences and optionals are refused as inputs
        for output, wanted in zip(case.model.graph.output, case.data_sets[0][1]):
            try:
                with np.errstate(all="ignore"):
                    calls.append((operation, case, as_array(wanted), *as_call(case, output.name)))
            except InputError as error:
                refused[operation].append(error)

    # One program for all cases, unoptimised, compiles far faster than hundreds of small ones.
    @jax.jit(compiler_options={"xla_backend_optimization_level": 0})
    def run_all(inputs):
        return [call(first) for (*_, call, _), first in zip(calls, inputs)]

    ran = collections.defaultdict(list)
    with np.errstate(all="ignore"):
        results = jax.device_get(run_all([first for *_, first in calls]))
    for (operation, case, wanted, *_), result in zip(calls, results):
        ran[operation].append((case, result, wanted))
    return ran, refused


def test_each_case_passes_or_is_refused_by_name(outcomes):
    ran, refused = outcomes
    assert ran.keys() == LISTED
    wrong = [
        case.name
        for results in ran.values()
        for case, result, wanted in results
        if result.shape != wanted.shape
        or not np.allclose(
            result,
            wanted.astype(float),
            max(case.rtol, {"float16": 2e-3, "bfloat16": 2e-2}.get(wanted.dtype.name, 0)),
            1e-5,
            equal_nan=True,
        )
    ]
    assert not wrong, " ".join(wrong)
    unnamed = [
        str(error)
        for operation, errors in refused.items()
        for error in errors
        if not isinstance(error, Unsupported) or operation not in str(error)
    ]
    assert unnamed == []
    assert sum(map(len, ran.values())) > 600
