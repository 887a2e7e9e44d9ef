"""The annealer's lanes and generations for a system, and for the device at hand."""

from jaxopt_ima.algorithms.memetic import MOVES, seconds_a_generation
from jaxopt_ima.algorithms.memetic.joint import JointMemetic
from jaxopt_ima.problems.design import DesignProblem
from jaxopt_ima.solving.construction import CONSTRUCTED_ABOVE
from jaxopt_ima.spec.demand_table import POINTS
from jaxopt_ima.spec.level import Level
from jaxsweep.devices import device_plan

_CPU_ISLANDS = 2  # on any CPU, so that the number of cores doesn't change a result
_CPU_ENTRIES, _CPU_LANES = (
    2048,
    64,
)  # lanes × width on a core, and the most lanes: longer runs do better there
_ACCELERATOR_ENTRIES, _ACCELERATOR_LANES = 2**20, 4096  # an accelerator needs so many threads to be full
_ACCELERATOR_MOVE_SECONDS = 1e-4  # assumed: a move is a few dozen launches, whatever the lanes
_FEWEST_LANES = 4
_MOST_SECONDS, _LARGE_LEVEL_SECONDS = 10.0, 2.5  # nominal ones; past a constructed start, more adds little
_MOVES_AN_ITEM = 20  # at least, so that each gets its turn often enough to find a place
_CHECKED_ITEMS = 100_000  # in all the points of a front: a second or two of exact analysis
_TABLE_BYTES = 12  # for each entry of a lane's table: int32, and the copies that a step makes


def islands() -> int:
    """How many threads share the lanes. An accelerator takes them all in one batch."""
    return 1 if device_plan().accelerator else _CPU_ISLANDS


def level_sizes(level: Level, effort: float) -> dict[str, int]:
    """`Memetic`'s sizes for a level: about √items / 2 seconds, from 1 to 10."""
    items, bins = len(level.items), len(level.bins)
    tested = bool(level.timing and level.timing.supplies)
    lanes = _lanes(items + bins, bins * (items + bins) * (2 + POINTS * tested))
    seconds = (
        _LARGE_LEVEL_SECONDS if items > CONSTRUCTED_ABOVE else min(max(items**0.5 / 2, 1), _MOST_SECONDS)
    )
    # Moves cost more with scheduling points, and with tasks that move together.
    slowdown = 1 + 2 * tested + bool(level.timing and level.together) / 2
    generations = seconds / _generation_seconds(seconds_a_generation(lanes, items, bins) * slowdown)
    generations = round(effort * max(generations, _MOVES_AN_ITEM * min(items, CONSTRUCTED_ABOVE) / MOVES))
    archive_size = min(_CHECKED_ITEMS // items + 2, 256)
    return {
        "population_size": islands() * lanes,
        "generations": max(generations, 1),
        "archive_size": archive_size,
    }


def design_sizes(problem: DesignProblem, effort: float) -> dict[str, int]:
    """`JointMemetic`'s: about 0.7 √tasks seconds, from 1 to 10."""
    entries = problem.times.size
    lanes = _lanes(max(entries, _CPU_ENTRIES), entries * problem.partitions.items)
    seconds = effort * min(max(0.7 * problem.tasks.items**0.5, 1), _MOST_SECONDS)
    generations = seconds / _generation_seconds(JointMemetic(population_size=lanes).seconds(problem))
    return {"population_size": islands() * lanes, "generations": max(round(generations), 8)}


def _lanes(width: int, table_entries: int) -> int:
    """On each island: a power of two that fills the device, and whose tables fit its memory."""
    plan = device_plan()
    lanes = min(_CPU_ENTRIES // width, _CPU_LANES)
    if plan.accelerator:
        lanes = min(
            _ACCELERATOR_ENTRIES // width, _ACCELERATOR_LANES, plan.memory // (_TABLE_BYTES * table_entries)
        )
    return 1 << (max(lanes, _FEWEST_LANES).bit_length() - 1)


def _generation_seconds(on_cpu: float) -> float:
    return MOVES * _ACCELERATOR_MOVE_SECONDS if device_plan().accelerator else on_cpu
