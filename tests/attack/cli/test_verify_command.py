"""`jaxattack verify` and `verify_property`, against a MILP, plain NumPy and VNN-COMP's answers."""

import csv
import itertools
import json
import re

import numpy as np
import onnx
import pytest
import typer
from onnx import helper, numpy_helper
from scipy.optimize import Bounds, LinearConstraint, milp
from typer.testing import CliRunner

from jaxattack.bounds.complete import input_splits
from jaxattack.cli.verify import command
from jaxattack.driver.properties import verify_property
from jaxsweep.errors import InputError

SIZES = (3, 10, 10, 2)


def random_layers(rng):
    return [
        (rng.normal(size=shape).astype(np.float32), rng.normal(size=shape[1]).astype(np.float32))
        for shape in itertools.pairwise(SIZES)
    ]


def run(layers, x):
    for weights, bias in layers[:-1]:
        x = np.maximum(x @ weights + bias, 0)
    return x @ layers[-1][0] + layers[-1][1]


def write_network(path, layers, activation="Relu"):
    nodes, constants = [helper.make_node("Flatten", ["x"], ["h0"])], []
    for k, layer in enumerate(layers):
        constants += map(numpy_helper.from_array, layer, (f"w{k}", f"b{k}"))
        nodes.append(helper.make_node("Gemm", [f"h{k}", f"w{k}", f"b{k}"], [f"z{k}"]))
        nodes.append(helper.make_node(activation, [f"z{k}"], [f"h{k + 1}"]))
    given = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["batch", SIZES[0], 1])
    made = helper.make_tensor_value_info(nodes[-2].output[0], onnx.TensorProto.FLOAT, None)
    onnx.save(helper.make_model(helper.make_graph(nodes[:-1], "tiny", [given], [made], constants)), path)
    return path


def box(lower, upper):
    return f"(and {' '.join(f'(<= {a} X_{i} {b})' for i, (a, b) in enumerate(zip(lower, upper)))})"


def write_property(path, *assertions, inputs=SIZES[0], outputs=SIZES[-1]):
    names = [f"X_{i}" for i in range(inputs)] + [f"Y_{i}" for i in range(outputs)]
    lines = [f"(declare-const {name} Real)" for name in names] + [f"(assert {each})" for each in assertions]
    path.write_text("\n".join(lines))
    return path


def least_maximum(layers, lower, upper):
    """The least max(Y_0, Y_1) over the box, by the big-M encoding."""
    hidden = sum(SIZES[1:-1])
    unit = np.eye(SIZES[0] + 2 * hidden + 1)  # x, then each ReLU's value, each one's switch, and the maximum
    source, first, rows, size = unit[: SIZES[0]], SIZES[0], [], np.maximum(-lower, upper)
    for weights, bias in layers[:-1]:
        z, size = weights.T @ source, size @ abs(weights) + abs(bias)
        source, on = (unit[start : start + len(bias)] for start in (first, first + hidden))
        big, first = size[:, None] * on, first + len(bias)
        rows += [(z - source, -bias), (source - z + big, bias + size), (source - big, 0 * bias)]
    rows.append((layers[-1][0].T @ source - unit[-1], -layers[-1][1]))
    ends = Bounds([*lower, *[0] * 2 * hidden, -np.inf], [*upper, *[np.inf] * hidden, *[1] * hidden, np.inf])
    switches = unit[SIZES[0] + hidden : -1].sum(0)
    constraints = [LinearConstraint(matrix, ub=limit) for matrix, limit in rows]
    return milp(unit[-1], constraints=constraints, integrality=switches, bounds=ends).fun


def counterexample(text):
    pairs = re.findall(r"\(([XY])_\d+ (-?\d+\.\d+)\)", text)
    return [np.array([float(value) for letter, value in pairs if letter == wanted]) for wanted in "XY"]


def verify(*arguments):
    app = typer.Typer()
    app.command()(command)
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


@pytest.fixture
def tiny(tmp_path):
    layers = random_layers(np.random.default_rng(0))
    return layers, write_network(tmp_path / "n.onnx", layers), tmp_path / "p.vnnlib"


@pytest.mark.parametrize(("split", "seed"), [*(("inputs", seed) for seed in range(8)), ("neurons", 0)])
@pytest.mark.slow
def test_answers_agree_with_a_milp_on_both_sides_of_the_true_minimum(tmp_path, split, seed):
    rng = np.random.default_rng(seed)
    layers, boxes = random_layers(rng), np.sort(rng.uniform(-2, 2, (2, 2, SIZES[0])), axis=1)
    network = write_network(tmp_path / "n.onnx", layers)
    least = min(least_maximum(layers, *ends) for ends in boxes)
    for limit, expected in ((least - 0.01, "unsat"), (least + 0.01, "sat")):
        either = f"(or {box(*boxes[0])} {box(*boxes[1])})"
        stated = write_property(tmp_path / "p.vnnlib", either, f"(<= Y_0 {limit})", f"(<= Y_1 {limit})")
        answer = verify_property(network, stated, time_limit=3600, split=split)
        assert answer.result == expected
    assert run(layers, answer.inputs).max() <= limit + 1e-5
    assert any((lower <= answer.inputs).all() and (answer.inputs <= upper).all() for lower, upper in boxes)


def test_a_violation_at_a_single_corner_is_never_proved_away(tmp_path):
    """With positive weights the outputs are least at the lower corner, so only rounding decides."""
    for seed in range(10):
        rng = np.random.default_rng(seed)
        layers, lower = [(abs(w), b) for w, b in random_layers(rng)], rng.uniform(-1, 100, SIZES[0])
        unsafe = f"(<= Y_0 {run(layers, lower)[0]})"
        stated = write_property(tmp_path / "p.vnnlib", box(lower, lower + 1), unsafe)
        assert verify_property(write_network(tmp_path / "n.onnx", layers), stated).result in (
            "sat",
            "unknown",
        )


def test_the_command_prints_and_writes_a_counterexample_that_holds(tiny, tmp_path):
    layers, network, stated = tiny
    lower, upper = np.array([-30, 0.1, 100]), np.array([-20, 0.1, 255])  # no float32 is 0.1
    limit = run(layers, np.linspace(lower, upper, 9))[:, 0].mean()
    write_property(stated, box(lower, upper), f"(or (>= Y_1 1e9) (>= Y_0 {limit}))")
    printed = verify(network, stated, "--result", tmp_path / "out.txt")
    assert printed.startswith("sat\n((X_0 ")
    assert printed == (tmp_path / "out.txt").read_text()
    x, y = counterexample(printed)
    assert (lower <= x).all()
    assert (x <= upper).all()
    assert y[0] >= limit
    np.testing.assert_allclose(y, run(layers, x), rtol=1e-4)
    assert json.loads(verify(network, stated, "--json"))["inputs"] == list(x)
    assert verify(network, stated, "--time-limit", 1e-6, "--result", tmp_path / "out.txt") == "timeout\n"
    assert (tmp_path / "out.txt").read_text() == "timeout\n"


def test_conditions_may_join_inputs(tiny):
    _, network, stated = tiny
    for total, expected in ((1.9, "sat"), (2.1, "unsat")):
        write_property(stated, box([0] * 3, [1] * 3), f"(>= (+ X_0 X_1) {total})", "(<= Y_0 1e6)")
        answer = verify_property(network, stated)
        assert answer.result == expected
        assert answer.inputs is None or answer.inputs[:2].sum() >= total


def test_a_point_that_the_network_does_not_confirm_is_not_printed(tiny, monkeypatch):
    _, network, stated = tiny
    examine = input_splits._examine

    def boasting(*arguments):
        found = examine(*arguments)
        return found._replace(value=found.value - 1e9)

    monkeypatch.setattr(input_splits, "_examine", boasting)
    write_property(stated, box([0] * 3, [1] * 3), "(>= Y_0 1e6)")
    assert verify(network, stated) == "unsat\n"


def test_bad_input_names_its_cause_and_loses_nothing(tiny, tmp_path):
    layers, network, stated = tiny
    unsafe = box([0] * 3, [1] * 3), "(>= Y_0 0)"
    with pytest.raises(InputError, match=r"has 2 outputs, but .* declares 3"):
        verify(network, write_property(stated, *unsafe, outputs=3))
    with pytest.raises(InputError, match="takes 1 × 3 × 1 inputs, but the property declares 2"):
        verify(network, write_property(stated, box([0] * 2, [1] * 2), unsafe[1], inputs=2))
    before = write_property(stated, *unsafe).read_text()
    with pytest.raises(InputError, match="holds something other than an answer"):
        verify(network, stated, "--result", stated)
    assert stated.read_text() == before
    with pytest.raises(InputError, match="above 0"):
        verify(network, stated, "--time-limit", 0)
    with pytest.raises(InputError, match=r"sin.onnx.*(Sin|sin)"):
        verify(write_network(tmp_path / "sin.onnx", layers, "Sin"), stated)
    layers[0][0][0, 0] = np.nan
    with pytest.raises(InputError, match="NaN"):
        verify(write_network(network, layers), stated)


def test_acas_xu_gets_the_competitions_answers(shared):
    runtime, folder = pytest.importorskip("onnxruntime"), shared / "verification"
    instances = list(csv.DictReader((folder / "answers.csv").read_text().splitlines()))
    for instance in (each for each in instances if "ACASXU" in each["onnx"]):
        answer = verify_property(folder / instance["onnx"], folder / instance["vnnlib"])
        assert answer.result == instance["answer"]
        if answer.result == "sat":
            session = runtime.InferenceSession(folder / instance["onnx"])
            given = {session.get_inputs()[0].name: answer.inputs.astype(np.float32).reshape(1, 1, 1, 5)}
            assert session.run(None, given)[0].argmin() == 0  # the property's unsafe advice
