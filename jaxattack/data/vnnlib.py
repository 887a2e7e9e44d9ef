"""VNN-LIB 1 properties, as VNN-COMP writes them: linear conditions on inputs X_i and outputs Y_j.

A file describes what must not happen. It is read into disjunctive normal form.
"""

import dataclasses
import gzip
import itertools
import math
import re
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxsweep.errors import InputError, suggest
from jaxsweep.text import decode

MOST_CONJUNCTIONS = 100_000  # in the normal form, which can be exponentially larger than the file
MOST_ENTRIES = 10**8  # of its arrays
LARGEST = float(np.finfo(np.float32).max)
DEEPEST = 100  # parentheses
COMPARISONS = ("<=", ">=", "<", ">", "=")
OPPOSITES = {"<=": ">", ">=": "<", "<": ">=", ">": "<="}
_VARIABLE = re.compile(r"[XY]_(0|[1-9][0-9]{0,8})")
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")

Sum = dict[str, float]  # each variable's coefficient, and under "" the constant


class Conjunction(NamedTuple):
    """A box of flat inputs x, and conditions on_outputs · y + on_inputs · x + constants ≤ 0 that all hold."""

    lower: np.ndarray  # (inputs,)
    upper: np.ndarray
    on_outputs: np.ndarray  # (conditions, outputs)
    on_inputs: np.ndarray  # (conditions, inputs)
    constants: np.ndarray  # (conditions,)
    strict: np.ndarray  # (conditions,): where it is < instead

    def holds(self, inputs: np.ndarray, outputs: np.ndarray) -> bool:
        """Whether these flat arrays meet it, in float64."""
        values = self.on_outputs @ outputs + self.on_inputs @ inputs + self.constants
        inside = (self.lower <= inputs) & (inputs <= self.upper)
        return bool(inside.all() and np.where(self.strict, values < 0, values <= 0).all())


class Property(NamedTuple):
    """It is violated by an input that meets any of the `unsafe` conjunctions."""

    inputs: int
    outputs: int
    unsafe: list[Conjunction]


def read_property(path: Path) -> Property:
    """The property in a .vnnlib or .vnnlib.gz file. A mistake raises `InputError` with its line."""
    content = path.read_bytes()
    try:
        content = gzip.decompress(content) if path.suffix == ".gz" else content
    except (OSError, EOFError, zlib.error):
        raise InputError(f"{path} is damaged, or not a gzip file") from None
    try:
        reader = _Reader()
        for form in _forms(decode(content, str(path))):
            reader.command(form)
        return reader.finish()
    except _Mistake as mistake:
        line, cause = mistake.args
        raise InputError(f"{path}{f' line {line}' if line else ''}: {cause}") from None


class _Mistake(Exception):
    """A line number or None, and the cause."""


class _Form(NamedTuple):
    """An S-expression: a word, or else a list."""

    line: int
    word: str
    items: list["_Form"]

    @property
    def head(self) -> str:
        return self.items[0].word if self.items else ""

    def operands(self, least: int, most: float = math.inf) -> list["_Form"]:
        if not least <= (count := len(self.items) - 1) <= most:
            wanted = f"{'' if most == least else 'at least '}{least} operand{'s' * (least > 1)}"
            raise _Mistake(self.line, f"{self.head!r} takes {wanted}, not {count}")
        return self.items[1:]


def _forms(text: str) -> list[_Form]:
    opened = [_Form(0, "", [])]
    for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
        for word in line.partition(";")[0].replace("(", " ( ").replace(")", " ) ").split():
            if word == ")":
                if len(opened) == 1:
                    raise _Mistake(number, "a ')' closes nothing")
                opened.pop()
                continue
            if word in ("assert", "declare-const") and len(opened) > 2:
                raise _Mistake(opened[1].line, "a '(' is never closed")
            opened[-1].items.append(form := _Form(number, "" if word == "(" else word, []))
            if word == "(":
                opened.append(form)
                if len(opened) > DEEPEST:
                    raise _Mistake(number, f"more than {DEEPEST} parentheses are open")
    if len(opened) > 1:
        raise _Mistake(opened[1].line, "a '(' is never closed")
    return opened[0].items


class _Condition(NamedTuple):
    """total ≤ 0, or < 0."""

    total: Sum
    strict: bool
    line: int


Alternatives = list[list[_Condition]]  # an `or` of `and`s


@dataclasses.dataclass
class _Reader:
    declared: dict[str, int] = dataclasses.field(default_factory=dict)  # each variable's line
    assertions: list[Alternatives] = dataclasses.field(default_factory=list)

    def command(self, form: _Form) -> None:
        if form.head == "assert":
            self.assertions.append(self.formula(form.operands(1, 1)[0]))
        elif form.head == "declare-const":
            name, kind = (part.word for part in form.operands(2, 2))
            if not _VARIABLE.fullmatch(name):
                raise _Mistake(form.line, f"variables are named X_0, X_1, … and Y_0, Y_1, …, not {name!r}")
            if kind != "Real":
                raise _Mistake(form.line, f"{name} must be Real, not {kind!r}")
            if name in self.declared:
                raise _Mistake(form.line, f"{name} is already declared on line {self.declared[name]}")
            self.declared[name] = form.line
        elif form.head in ("vnnlib-version", "declare-network"):
            raise _Mistake(form.line, "this is VNN-LIB 2; only version 1, with declare-const, is read")
        elif form.word:
            raise _Mistake(form.line, f"{form.word[:40]!r} is outside parentheses; comments begin with ';'")
        elif form.head not in ("set-logic", "check-sat", "get-model", "exit"):
            choices = suggest(form.head, ["assert", "declare-const"])
            raise _Mistake(form.line, f"unknown command {form.head!r}; {choices}")

    def formula(self, form: _Form, negated: bool = False) -> Alternatives:
        if form.head == "not":
            return self.formula(form.operands(1, 1)[0], not negated)
        if form.head in ("and", "or"):
            parts = [self.formula(part, negated) for part in form.operands(1)]
        elif form.head in COMPARISONS:
            sides = list(itertools.pairwise(map(self.term, form.operands(2))))
            parts = []
            for relation in ("<=", ">=") if form.head == "=" else (form.head,):
                relation = OPPOSITES[relation] if negated else relation
                sign = 1 if relation[0] == "<" else -1
                totals = (_combined(pair, (sign, -sign), form.line) for pair in sides)
                parts += [[[_Condition(total, len(relation) == 1, form.line)]] for total in totals]
        else:
            came = form.word or f"({form.head} …)"
            wanted = f"and, or, not, or one of {' '.join(COMPARISONS)}"
            raise _Mistake(form.line, f"expected a condition that begins with {wanted}; found {came}")
        if (form.head == "or") != negated:
            return list(itertools.chain(*parts))
        return _all_of(parts, form.line)

    def term(self, form: _Form) -> Sum:
        if form.word in self.declared:
            return {form.word: 1.0}
        if _NUMBER.fullmatch(form.word):
            return {"": float(form.word)}
        if _VARIABLE.fullmatch(form.word):
            raise _Mistake(form.line, f"{form.word} is not declared")
        if form.word:
            raise _Mistake(form.line, f"{form.word[:40]!r} is neither a variable nor a number such as -0.5")
        if form.head not in ("+", "-", "*", "/"):
            raise _Mistake(form.line, f"expected a sum with + - * or /; found ({form.head} …)")
        terms = list(map(self.term, form.operands(2 if form.head == "/" else 1)))
        if form.head in "+-":
            signs = [1 if form.head == "+" else -1] * len(terms)
            return _combined(terms, [1, *signs[1:]] if terms[1:] else signs, form.line)
        first, *factors = sorted(terms, key=lambda term: not any(term)) if form.head == "*" else terms
        if any(map(any, factors)):
            raise _Mistake(form.line, f"only linear conditions are read, and this {form.head!r} is not one")
        factor = math.prod(term.get("", 0.0) for term in factors)
        if form.head == "/" and not factor:
            raise _Mistake(form.line, "a division by 0")
        return _combined([first], [factor if form.head == "*" else 1 / factor], form.line)

    def count(self, letter: str) -> int:
        names = {name for name in self.declared if name[0] == letter}
        for index in range(max(len(names), 1)):
            if f"{letter}_{index}" not in names:
                last = max(names, key=lambda name: int(name[2:]), default="")
                raise _Mistake(self.declared.get(last), f"{letter}_{index} is not declared")
        return len(names)

    def finish(self) -> Property:
        inputs, outputs = self.count("X"), self.count("Y")
        # What all alternatives share is worked out once: mostly it is the whole box.
        shared = [condition for each in self.assertions if len(each) == 1 for condition in each[0]]
        choices = [each for each in self.assertions if len(each) > 1]
        alternatives = _all_of(choices, choices[-1][0][0].line if choices else None)
        everything = np.full(inputs, -np.inf), np.full(inputs, np.inf)
        *box, common = _narrowed(*everything, shared)
        if (crossed := np.flatnonzero(box[0] > box[1])).size:
            name, ends = f"X_{crossed[0]}", [end[crossed[0]] for end in box]
            line = max(condition.line for condition in shared if name in condition.total)
            raise _Mistake(line, f"{name} must be at least {ends[0]} and at most {ends[1]}, so no input fits")
        unsafe, entries = [], 0
        for conditions in alternatives:
            lower, upper, own = _narrowed(box[0], box[1], conditions)
            for side, end in (("lower", lower), ("upper", upper)):
                if (endless := np.flatnonzero(np.isinf(end))).size:
                    name = f"X_{endless[0]}"
                    line = conditions[0].line if end is not box[side == "upper"] else self.declared[name]
                    raise _Mistake(line, f"{name} has no {side} bound; every input needs both")
            entries += len(common + own) * (inputs + outputs) + 2 * inputs
            if entries > MOST_ENTRIES:
                raise _Mistake(None, f"its conditions need more than {MOST_ENTRIES:,} coefficients")
            if (lower <= upper).all():
                unsafe.append(_conjunction(lower, upper, common + own, outputs))
        if not unsafe:
            raise _Mistake(choices[-1][0][0].line, "in every alternative, some input's bounds cross")
        if not any(each.on_outputs.any() for each in unsafe):
            raise _Mistake(None, "nothing is asserted of the outputs; is the file cut short?")
        return Property(inputs, outputs, unsafe)


def _combined(terms: Sequence[Sum], factors: Sequence[float], line: int) -> Sum:
    total = Sum()
    for term, factor in zip(terms, factors):
        for name, value in term.items():
            total[name] = total.get(name, 0.0) + factor * value
    if not all(abs(value) <= LARGEST for value in total.values()):
        raise _Mistake(line, "a number is too large for float32")
    return {name: value for name, value in total.items() if value}


def _all_of(parts: list[Alternatives], line: int | None) -> Alternatives:
    count = math.prod(map(len, parts))
    if count > MOST_CONJUNCTIONS or count * sum(max(map(len, part)) for part in parts) > MOST_ENTRIES:
        raise _Mistake(
            line, f"the 'or's multiply out to too many alternatives; the most is {MOST_CONJUNCTIONS:,}"
        )
    return [list(itertools.chain(*choice)) for choice in itertools.product(*parts)]


def _narrowed(
    lower: np.ndarray, upper: np.ndarray, conditions: list[_Condition]
) -> tuple[np.ndarray, np.ndarray, list[_Condition]]:
    """The box within the conditions on single inputs, and the conditions that it doesn't express."""
    ends: dict[bool, dict[int, float]] = {False: {}, True: {}}
    others = []
    for condition in conditions:
        names = [name for name in condition.total if name]
        if len(names) == 1 and names[0][0] == "X":
            index, factor = int(names[0][2:]), condition.total[names[0]]
            end, known = -condition.total.get("", 0.0) / factor + 0.0, ends[factor > 0]
            end = math.nextafter(end, -factor * math.inf) if condition.strict else end
            known[index] = (min if factor > 0 else max)(end, known.get(index, end))
        else:
            others.append(condition)
    box = [lower, upper]
    for side, tighter in ((False, np.maximum), (True, np.minimum)):
        if ends[side]:
            box[side] = box[side].copy()
            tighter.at(box[side], list(ends[side]), list(ends[side].values()))
    return box[0], box[1], others


def _conjunction(
    lower: np.ndarray, upper: np.ndarray, conditions: list[_Condition], outputs: int
) -> Conjunction:
    conditions = conditions or [_Condition({"": -1.0}, False, 0)]  # any input of the box is unsafe
    rows = {letter: np.zeros((len(conditions), size)) for letter, size in (("Y", outputs), ("X", len(lower)))}
    for number, condition in enumerate(conditions):
        for name, factor in condition.total.items():
            if name:
                rows[name[0]][number, int(name[2:])] = factor
    constants = np.array([condition.total.get("", 0.0) for condition in conditions])
    strict = np.array([condition.strict for condition in conditions])
    return Conjunction(lower, upper, rows["Y"], rows["X"], constants, strict)
