"""Parameters, their text form, and what importing costs."""

import math
import subprocess
import sys

import jax
import numpy as np
import pytest

from jaxsweep import InputError
from jaxsweep.pytree import PyTree, static, traced
from jaxsweep.registry import parse_vary

EDGE = {"pydantic", "yaml", "openpyxl", "typer", "rich", "jinja2", "matplotlib", "onnx", "PIL", "safetensors"}


class Method(PyTree):
    size: int = static(3, low=1)
    rate: float = traced(0.5, above=0, high=1)


def test_numbers_are_leaves_and_shapes_are_not():
    assert jax.tree.leaves(Method()) == [0.5]
    rows = jax.vmap(lambda method: method.rate * np.ones(method.size))(Method(rate=np.array([0.25, 1.0])))
    assert rows.tolist() == [[0.25] * 3, [1.0] * 3]


@pytest.mark.parametrize(
    "wrong", [{"size": 0}, {"size": 1.5}, {"rate": 0}, {"rate": math.nan}, {"rate": "x"}]
)
def test_a_value_past_its_limits_is_named(wrong):
    with pytest.raises(InputError, match=f"Method: {next(iter(wrong))} must be"):
        Method(**wrong)


def test_values_are_read_as_people_type_them():
    assert parse_vary(["a-b=1, 0.5,8/256,inf,True,word"]) == {"a_b": [1, 0.5, 1 / 32, math.inf, True, "word"]}


def imported_by(script):
    script += "; import sys; print(*{name.partition('.')[0] for name in sys.modules})"
    return set(
        subprocess.run(
            [sys.executable, "-c", script], capture_output=True, text=True, check=True
        ).stdout.split()
    )


def test_kernels_import_no_edge_library_and_make_no_array():
    script = (
        "import jax, jaxopt_ima as ima, jaxattack as ja; "
        "ima.optimize, ima.MSQMODE(), ima.Memetic(), ja.attack_one, ja.certify_one, ja.Model, ja.ASES(), "
        "ja.ControlledLp, ja.PatchSearch(); assert not jax.live_arrays()"
    )
    assert not imported_by(script) & EDGE


@pytest.mark.parametrize("package", ["jaxopt_ima", "jaxattack"])
def test_help_imports_nothing_heavy(package):
    script = (
        f"import importlib, pkgutil, {package}.cli as cli; "
        "[importlib.import_module(f'{cli.__name__}.{found.name}') "
        "for found in pkgutil.iter_modules(cli.__path__)]"
    )
    assert not imported_by(script) & {"jax", "numpy", "pydantic", "matplotlib"}
