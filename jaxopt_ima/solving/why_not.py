"""Explain a level that has no allocation: a small conflict, and the allocation that breaks least."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from jaxopt_ima.solving.budget import Budget, BudgetExhausted
from jaxopt_ima.solving.exact import milp
from jaxopt_ima.solving.exact.dynamic_programme import exact_front, work
from jaxopt_ima.solving.exact.parts import move_limit, only
from jaxopt_ima.solving.exact.proofs import Proof, listed, quick_proof
from jaxopt_ima.spec.checker import Evaluation, evaluate
from jaxopt_ima.spec.level import LEVELS, Level

Entry = TypeVar("Entry")
Rule = tuple[str, int]  # its kind, and the index of the group or item
_MOST_TRIALS = 150  # proofs tried in one filter: enough to leave a conflict of 30 items minimal
_READABLE = 30  # items; nobody reads a longer conflict
_SMALL_WORK = 2e8  # pairs of subsets, up to which the dynamic programme decides sooner than the MILP


def impossible(level: Level, budget: Budget) -> bool:
    """Whether it can be proved, within the budget, that the level has no allocation."""
    if quick_proof(level):
        return True
    if work(level) > _SMALL_WORK:
        return milp.decide(budget, level).impossible
    try:
        return next(exact_front(level, budget), None) is None
    except BudgetExhausted:
        return False


def conflict(level: Level, proof: Proof, budget: Budget) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Items, and rules in words, that have no allocation. Each is dropped if the proof holds without it."""
    # Dropping a few of the many items that overfill the totals would tell a reader nothing.
    evident = len(proof.items) > _READABLE and quick_proof(only(level, proof.items)) is not None

    def proved(part: Level) -> bool:
        return bool(quick_proof(part)) if evident else impossible(part, budget.part(0.2))

    items = proof.items
    if not evident:
        items = _deletion_filter(items, lambda kept: bool(kept) and proved(only(level, kept)), budget)
    part = only(level, items)
    rules = _deletion_filter(tuple(_rules(part)), lambda kept: proved(_with_rules(part, kept)), budget)
    return part.items, tuple(_in_words(part, *rule) for rule in rules)


def nearest(level: Level, budget: Budget) -> Evaluation:
    """A little-violating allocation of a small level: each item in turn where it breaks least, then moves."""
    places = [-1] * len(level.items)

    def severity(item: int, bin_: int) -> float:
        return evaluate(level, [*places[:item], bin_, *places[item + 1 :]]).severity

    for sweep in range(4):
        for item in sorted(range(len(places)), key=lambda item: -level.time.demand[item][0]):
            if sweep == 0 or budget.seconds:
                places[item] = min(range(len(level.bins)), key=lambda bin_: severity(item, bin_))
    return evaluate(level, places)


def _deletion_filter(
    entries: tuple[Entry, ...], suffice: Callable[[tuple[Entry, ...]], bool], budget: Budget
) -> tuple[Entry, ...]:
    """Chinneck's deletion filter, by halves: drop ever shorter runs of entries while the rest suffice."""
    length, trials = len(entries), _MOST_TRIALS
    while length:
        start = 0
        while start < len(entries) and trials and budget.seconds:
            trials -= 1
            if suffice(rest := entries[:start] + entries[start + length :]):
                entries = rest
            else:
                start += length
        length = min(length // 2, len(entries))
    return entries


def _rules(level: Level) -> Iterator[Rule]:
    yield from (("separate", index) for index in range(len(level.separate)))
    yield from (("together", index) for index in range(len(level.together)))
    yield from (("allowed", item) for item, row in enumerate(level.allowed or ()) if not all(row))
    yield from [("moves", 0)] * (move_limit(level) is not None) + [("deadlines", 0)] * bool(level.timing)
    used = [index for index, resource in enumerate(level.resources) if any(map(any, resource.demand))]
    yield from (("resource", index) for index in reversed(used))


def _with_rules(level: Level, kept: Sequence[Rule]) -> Level:
    rules, bins = set(kept), len(level.bins)
    separate = [index for kind, index in kept if kind == "separate"]
    resources = tuple(
        own
        if ("resource", index) in rules
        else dataclasses.replace(own, capacity=(sum(map(max, own.demand)),) * bins)
        for index, own in enumerate(level.resources)
    )
    allowed = tuple(
        row if ("allowed", item) in rules else (True,) * bins for item, row in enumerate(level.allowed or ())
    )
    return dataclasses.replace(
        level,
        resources=resources,
        periodic=level.periodic and ("deadlines", 0) in rules,
        timing=level.timing if ("deadlines", 0) in rules else None,
        separate=tuple(level.separate[index] for index in separate),
        separate_rules=tuple(level.separate_rules[index] for index in separate),
        together=tuple(level.together[index] for kind, index in kept if kind == "together"),
        allowed=allowed or None,
        max_moves=level.max_moves if ("moves", 0) in rules else None,
    )


def _in_words(level: Level, kind: str, index: int) -> str:
    if kind in ("separate", "together"):
        names = listed([level.items[item] for item in getattr(level, kind)[index]])
        return f"{level.separate_rules[index] if kind == 'separate' else kind}: {names}"
    if kind == "allowed" and level.allowed:
        bins = listed([name for name, open_ in zip(level.bins, level.allowed[index]) if open_])
        why = "periods" if any(item == index for item, _ in level.misfits) else "allowed"
        return f"{why}: {level.items[index]} " + (f"only in {bins}" if bins else "suits no node's frame")
    if kind == "moves":
        return f"at most {level.max_moves} may move"
    if kind == "resource":
        return f"the {LEVELS[level.kind].bins}' {level.resources[index].name}"
    return "the deadlines"
