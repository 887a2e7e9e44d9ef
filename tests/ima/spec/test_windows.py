"""Tables of windows: those that are built, and an integrator's own."""

import random
from fractions import Fraction

import pytest

import jaxopt_ima as ima
from jaxsweep.errors import InputError


def on_one_node(partitions, node, tasks=(), **given):
    """Partitions are (frame, period) by name; tasks lie in the first."""
    rows = [{"name": name, "frame": frame, "period": period} for name, (frame, period) in partitions.items()]
    system = ima.System(tasks=tasks, partitions=rows, nodes=[{"name": "n", **node}])
    places = {task["name"]: rows[0]["name"] for task in tasks}
    return ima.check(system, {"tasks": places, "partitions": dict.fromkeys(partitions, "n"), **given})


def table(*rows):
    return {"n": [dict(zip(("partition", "start", "duration", "period_start"), row)) for row in rows]}


def spans(design):
    return [(window.partition, window.start, window.duration) for window in design.windows["n"]]


def test_any_periods_that_divide_the_frame_get_their_budgets_up_to_a_full_node():
    draw, full, uneven = random.Random(0), 0, 0
    for _ in range(250):
        partitions, left = {}, Fraction(1)
        for name in "abcde":
            period = draw.choice([4, 5, 6, 10, 12, 15, 20, 30, 60])
            if frame := min(draw.randint(1, period // 2), int(left * period)):
                partitions[name], left = (frame, period), left - Fraction(frame, period)
        design = on_one_node(partitions, {"frame": 60, "tick": 1, "switch": draw.choice([0, 0.1])})
        assert design.feasible
        owners = [None] * 60
        for name, start, duration in spans(design):
            assert start.denominator == duration.denominator == 1
            for tick in range(int(start), int(start + duration)):
                assert owners[tick] is None
                owners[tick] = name
        for name, (frame, period) in partitions.items():
            assert {owners[begin : begin + period].count(name) for begin in range(0, 60, period)} == {frame}
        again = ima.check(design.system, design.saved())
        assert (again.feasible, again.windows, again.supplies) == (True, design.windows, design.supplies)
        full, uneven = full + (not left), uneven + any(s.cycle > s.period for s in design.supplies.values())
    assert min(full, uneven) >= 10


def test_whole_windows_are_found_where_they_exist():
    apart = on_one_node({"a": (2, 20), "b": (2, 30)}, {"frame": 60})
    assert [start for _, start, _ in spans(apart)] == [0, 2, 20, 32, 40]
    # Largest first into the first gap would split the last of these.
    packed = on_one_node(
        {"a": (1, 11)} | dict(zip("bcdefg", ((q, 22) for q in (5, 4, 4, 3, 2, 2)))), {"frame": 22}
    )
    assert all(window.period_start for window in packed.windows["n"])


def test_windows_last_whole_ticks_and_the_load_counts_them():
    partitions = {"a": (4.99, 10), "b": (5.02, 20)}
    assert spans(on_one_node(partitions, {"frame": 20, "tick": 0.5})) == [
        ("a", 0, 5),
        ("b", 5, 5),
        ("a", 10, 5),
        ("b", 15, 0.5),
    ]
    [fault] = on_one_node(partitions, {"frame": 20, "tick": 2, "cap": 0.85}).violations
    assert (fault.rule, fault.excess) == ("time", 1)
    assert [fault.rule for fault in on_one_node({"a": (4, 10)}, {"frame": 20, "tick": 4}).violations] == [
        "periods"
    ]


def test_an_integrators_table_decides_the_response_times():
    def response(*rows, switch=0):
        tasks = [{"name": "t", "wcet": 1, "period": 20}]
        design = on_one_node({"p": (4, 20)}, {"frame": 20, "switch": switch}, tasks, windows=table(*rows))
        assert design.feasible
        return design.finish["t"]

    assert response(("p", 3, 4)) == 17
    assert response(("p", 0, 2), ("p", 10, 2)) == 9
    assert response(("p", 0, 2), ("p", 10, 2), switch=1.5) == 20


def test_periods_may_count_from_a_partitions_first_window_or_as_flagged():
    tasks = [{"name": "t", "wcet": 2, "period": 10, "release": "window"}]
    rows = [("p", 1, 1), ("p", 7, 2), ("p", 11, 1), ("p", 17, 2)]
    assert on_one_node({"p": (3, 10)}, {"frame": 20}, tasks, windows=table(*rows)).finish == {"t": 7}
    flagged = table(*((*row, row[2] == 2) for row in rows))
    design = on_one_node({"p": (3, 10)}, {"frame": 20}, tasks, windows=flagged)
    assert design.finish == ima.check(design.system, design.saved()).finish == {"t": 2}
    assert on_one_node(
        {"p": (3, 10)}, {"frame": 20}, windows=table(("p", 8, 3), ("p", 11, 0.5), ("p", 18, 2), ("p", 0, 1))
    )


@pytest.mark.parametrize(
    ("given", "rule", "excess", "words"),
    [
        ({"windows": table(("p", 0, 4), ("q", 3, 2), ("p", 10, 4))}, "windows", 1, "overlaps one of p"),
        ({"windows": table(("p", 0, 4), ("q", 4, 2), ("p", 18, 4))}, "windows", 2, "after the major frame"),
        ({"windows": table(("p", 0, 4), ("q", 4.5, 2), ("p", 10, 4))}, "windows", 0.5, "whole ticks"),
        (
            {"windows": table(("p", 0, 5), ("q", 5, 2), ("p", 10, 3))},
            "windows",
            1,
            "p gets 3 on n in its period from 10",
        ),
        ({"windows": table(("p", 0, 4), ("p", 10, 4))}, "windows", 2, "q gets 0"),
        ({"windows": table(("p", 0, 8), ("q", 8, 2), ("p", 10, 8))}, "time", 2, "capped at 16"),
        ({"budgets": {"p": {"frame": 3}}}, "budgets", 1, "gives p a frame of 3, and the system 4"),
        ({"frames": {"n": 40}}, "budgets", 20, "gives n a frame of 40"),
    ],
)
def test_a_wrong_table_breaks_a_rule(given, rule, excess, words):
    design = on_one_node({"p": (4, 10), "q": (2, 20)}, {"frame": 20, "tick": 1, "cap": 0.8}, **given)
    [fault] = design.violations
    assert (fault.rule, fault.excess) == (rule, excess)
    assert words in fault.message
    assert "windows" not in given or not ima.check(design.system, design.saved())


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"windows": table(("pp", 0, 4))}, "'pp' is not among the system's partitions; did you mean 'p'"),
        ({"windows": table(("p", -1, 4))}, "windows, n, row 1, start: must be at least 0"),
        ({"windows": table(("p", 0))}, "row 1, duration: missing"),
        ({"windows": [1]}, "windows: "),
        ({"frames": {"m": 20}}, "'m' is not among the system's nodes"),
    ],
)
def test_a_malformed_table_is_refused(given, words):
    with pytest.raises(InputError, match=words):
        on_one_node({"p": (4, 10)}, {"frame": 20}, **given)


def test_saved_times_stay_exact_beyond_a_floats_digits():
    design = on_one_node({"p": ("0.1000000000000000000001", 1), "q": (0.25, 1)}, {"frame": 1})
    assert ima.check(design.system, design.saved()).windows == design.windows
