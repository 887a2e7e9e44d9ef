import gzip
import operator

import numpy as np
import pytest

from jaxattack.data.vnnlib import read_property
from jaxsweep.errors import InputError

DECLARED = "".join(f"(declare-const {name} Real)\n" for name in ("X_0", "X_1", "Y_0", "Y_1"))
BOX = "(assert (<= -1 X_0 1))\n(assert (and (>= X_1 (- 2)) (<= (* 2 X_1) 4.0e0)))\n"  # lines 5 and 6
UNSAFE = "(assert (>= Y_0 Y_1))\n"


@pytest.fixture
def read(tmp_path):
    def read(content, name="p.vnnlib"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_property(tmp_path / name)

    return read


def random_formula(rng, depth):
    """Its text, and a function that evaluates it."""
    if depth == 0:
        relations = {
            "<=": operator.le,
            "<": operator.lt,
            ">=": operator.ge,
            ">": operator.gt,
            "=": operator.eq,
        }
        word, (a, b), c = rng.choice(list(relations)), rng.choice(4, 2), rng.integers(-1, 2)
        names, factor = ("X_0", "X_1", "Y_0", "Y_1"), rng.choice([-2, 0, 0, 1])
        text = f"({word} (- {names[a]} (* {names[b]} {factor})) (/ {2 * c} 2))"
        return text, lambda v: relations[word](v[a] - v[b] * factor, c)
    word = rng.choice(["and", "or", "or", "not"])
    texts, parts = zip(*(random_formula(rng, depth - 1) for _ in range(1 if word == "not" else 2)))
    join = {"and": all, "or": any, "not": lambda truths: not truths[0]}[word]
    return f"({word} {' '.join(texts)})", lambda v: join([part(v) for part in parts])


@pytest.mark.parametrize("seed", range(20))
def test_the_normal_form_means_what_the_file_says(read, seed):
    rng = np.random.default_rng(seed)
    text, holds = random_formula(rng, 3)
    stated = read(f"{DECLARED}{BOX}(assert (or {text} (>= Y_0 9)))")
    for v in rng.integers(-2, 3, (100, 4)).astype(float):
        assert any(each.holds(v[:2], v[2:]) for each in stated.unsafe) == (holds(v) and abs(v[0]) <= 1)


def test_alternatives_of_inputs_and_of_outputs_multiply(read):
    inputs = "(assert (or (and (>= X_0 0.5)) (and (<= X_0 -0.5)) (>= X_0 7)))"
    stated = read(f"{DECLARED}{BOX}{inputs} (assert (or (<= Y_0 3) (<= Y_1 Y_0)))")
    found = [(*c.lower, *c.upper, *c.on_outputs.ravel(), *c.constants) for c in stated.unsafe]
    boxes, outputs = [(0.5, -2, 1, 2), (-1, -2, -0.5, 2)], [(1, 0, -3), (-1, 1, 0)]
    assert found == [box + row for box in boxes for row in outputs]


def test_files_as_they_are_saved_read_the_same(read):
    text = f"; a comment (with a bracket\n{DECLARED}{BOX}{UNSAFE}"
    np.testing.assert_equal(read(gzip.compress(text.encode()), "p.vnnlib.gz"), read(text))
    for other in ("\ufeff" + text.replace("\n", "\r\n"), text.replace("\n", "\r"), text + "(check-sat)"):
        np.testing.assert_equal(read(other), read(text))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BOX + "(assert (>= Y_0 Y_1)\n" + UNSAFE, "line 7: a '(' is never closed"),
        (BOX + "(assert (>= Y_0 Y_1)))", "line 7: a ')' closes nothing"),
        (BOX + "(assert (or\n(>= Y_0 Y_2)))", "line 8: Y_2 is not declared"),
        (BOX + "(assert (>= Y_0 0,5))", "line 7: '0,5' is neither a variable nor a number"),
        (BOX + "(assert (>= Y_0 nan))", "line 7: 'nan' is neither"),
        (BOX + "(assert (>= Y_0 1e99))", "line 7: a number is too large"),
        (BOX + "(assert (>= (* Y_0 Y_1) 0))", "line 7: only linear conditions"),
        (BOX + "(assert (>= (/ Y_0 0) 0))", "line 7: a division by 0"),
        (BOX + "(assert (>= Y_0))", "line 7: '>=' takes at least 2 operands, not 1"),
        (BOX + "(assert (=> Y_0 Y_1))", "line 7: expected a condition"),
        (BOX + "(asert (>= Y_0 0))", "line 7: unknown command 'asert'; did you mean 'assert'?"),
        (BOX + "# unsafe\n" + UNSAFE, "line 7: '#' is outside parentheses"),
        (BOX + "(assert (>= X_0 2))\n" + UNSAFE, "line 7: X_0 must be at least 2.0 and at most 1.0"),
        (BOX + "(declare-const Y_3 Real)\n" + UNSAFE, "line 7: Y_2 is not declared"),
        (BOX + "(declare-const Y_1 Real)", "line 7: Y_1 is already declared on line 4"),
        (BOX + "(declare-const Y_2 Int)", "line 7: Y_2 must be Real"),
        (BOX + "(vnnlib-version <2.0>)", "line 7: this is VNN-LIB 2"),
        (BOX + "(assert (or (<= Y_0 0) (<= Y_1 0)))" * 40, "line 7: the 'or's multiply out"),
        (BOX + "(" * 5000, "line 7: more than 100 parentheses"),
        (BOX, "nothing is asserted of the outputs"),
        ("(assert (<= 0 X_0 1)) (assert (>= X_1 0))" + UNSAFE, "line 2: X_1 has no upper bound"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_mistake_gets_its_line_and_cause(read, text, message):
    with pytest.raises(InputError) as caught:
        read(DECLARED + text)
    assert message in str(caught.value)
    assert "p.vnnlib" in str(caught.value)
