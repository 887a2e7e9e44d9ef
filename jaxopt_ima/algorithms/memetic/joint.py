"""The annealer on both levels at once, where the allocation decides the budgets.

Lanes, rounds, adaptive penalties, the archive and the islands are `Memetic`'s. The move differs: a task's
effect on a budget is no sum over pairs, so a lane proposes one change, estimates the whole design again, and
accepts by Metropolis' rule. Each lane has its own weight on communication, so that they span the front.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_ima.algorithms.archive import Archive, empty_archive, offer, to_front
from jaxopt_ima.algorithms.base import Front
from jaxopt_ima.algorithms.memetic import MOVES, Memetic
from jaxopt_ima.algorithms.memetic.rounds import initial_allocations
from jaxopt_ima.problems.base import Scores
from jaxopt_ima.problems.design import Candidate, DesignProblem, Estimate, estimate
from jaxopt_ima.problems.draws import Draws, new_seed

# The kinds of move, and how often each is drawn. A task goes to any partition that it may enter, to that of
# a random task, or to that of a task that it talks to.
_KINDS = {"scatter": 5, "join": 22, "follow": 14, "swap": 40, "merge": 1, "host": 4, "hosts": 3}
_KINDS |= {"rung": 6, "ladder": 2, "spare": 3}
_ROUND_ENDS = 0.45, 0.7, 0.87, 1.0  # as shares of the run; each round restarts from the archive
_ROUND_STARTS = 0.0, 0.3, 0.45, 0.6  # along the cooling: later rounds are reheated less
_HOT, _COLD = 0.1, 0.002  # in a task's mean share of a node, at the default `hot` and `cold`
_MEAN_WEIGHT = 1.0  # of the mean load beside the largest: overhead that is saved anywhere can be passed on
_COST_WEIGHTS = 0.01, 4.0  # the range over the lanes that care: load, relative, for all communication
_INFEASIBLE_SHARE = 0.4  # of the time, at which a lane's penalty weight holds still
_PENALTY_RANGE = 1.0, 3000.0  # in temperatures
_NEW_RUNG_SHARE = 0.15  # of the moves of a task, which also give its new partition the task's own period


class JointLane(NamedTuple):
    candidate: Candidate
    table: Array  # `DesignProblem.sums`, like the next
    interference: Array
    found: Estimate
    penalty: Array


class JointState(NamedTuple):
    seed: Array
    done: Array  # generations
    phase: Array  # of the run, from 0 to 1
    round: Array
    cost_weight: Array  # (lanes,)
    lanes: JointLane
    archive: Archive


class JointMemetic(Memetic):
    """`Memetic` for a `DesignProblem`. Of its parameters, `hot`, `cold` and `haste` count here."""

    def init(self, key: Array, problem: Any) -> Any:
        starts = jnp.zeros((self.population_size, problem.num_variables), jnp.int32)
        shapes = jax.eval_shape(lambda: _lanes_at(problem, starts))
        lanes = jax.tree.map(lambda values: jnp.zeros(values.shape, values.dtype), shapes)
        archive = empty_archive(self.archive_size, problem.num_variables)
        return JointState(
            new_seed(key), jnp.int32(0), jnp.float32(0), jnp.int32(-1), lanes.penalty, lanes, archive
        )

    def front(self, state: Any, problem: Any) -> Front:
        return to_front(state.archive, problem, state.done * jnp.float32(self.population_size * MOVES))

    def seconds(self, problem: DesignProblem) -> float:
        entries = problem.times.size + 2 * problem.num_variables + len(problem.messages)
        return MOVES * (3e-5 + 3e-9 * self.population_size * entries)

    def _step(self, state: Any, problem: Any) -> Any:
        draws, ends = Draws(state.seed, state.done), jnp.array((0, *_ROUND_ENDS))
        round_ = (state.phase >= ends[1:-1]).sum()
        state = jax.lax.cond(round_ > state.round, lambda: _restarted(state, problem, draws), lambda: state)
        phase = state.phase + (1 - state.phase) / jnp.maximum(self.generations - state.done, 1)
        start = jnp.array(_ROUND_STARTS)[round_]
        progress = start + (1 - start) * jnp.minimum(
            (phase - ends[round_]) / (ends[round_ + 1] - ends[round_]), 1
        )
        hot, cold = _HOT * self.hot / Memetic.hot, _COLD * self.cold / Memetic.cold
        # A move shifts the load of one task, or the cost of one message.
        scale = problem.partitions.bins / problem.tasks.items
        scale += 4 * state.cost_weight / max(len(problem.messages) + len(problem.delay_costs), 1)
        temperature = scale * hot * (cold / hot) ** progress

        def one_lane(lane: JointLane, chances: Array, cost_weight: Array, temperature: Array) -> Any:
            return _anneal(problem, lane, chances, cost_weight, temperature, self.haste)

        chances = draws.uniform((self.population_size, MOVES, 8))
        lanes, (columns, best) = jax.vmap(one_lane)(state.lanes, chances, state.cost_weight, temperature)
        scores = Scores((best.utilizations.max(axis=1), best.cost), best.violation[None])
        archive = offer(state.archive, columns.T, scores)
        return state._replace(done=state.done + 1, phase=phase, round=round_, lanes=lanes, archive=archive)


def _restarted(state: JointState, problem: DesignProblem, draws: Draws) -> JointState:
    """Half the lanes seek the least load. After the first round each takes the best point for its weight."""
    size, archive = len(state.cost_weight), state.archive
    quantile = 2 * (jnp.arange(size) + draws.uniform((size,))) / size - 1
    low, high = _COST_WEIGHTS
    cost_weight = low * (high / low) ** quantile
    load, cost = archive.objectives
    member = jnp.argmin(jnp.log(load)[None] + cost_weight[:, None] * cost[None], axis=1)

    holders = initial_allocations(draws, problem.tasks, size)
    hosts = initial_allocations(draws, problem.partitions, size)
    choices = draws.below((problem.partitions.bins, size), len(problem.ladders))
    ladders = jnp.take_along_axis(problem.ladder_choices, choices, axis=1)
    fresh = jnp.concatenate([holders, hosts, 0 * hosts + problem.natural_rung.min(), 0 * hosts, ladders])
    starts = jnp.where(state.round < 0, fresh, archive.members[:, member])
    return state._replace(cost_weight=cost_weight, lanes=_lanes_at(problem, starts.T))


def _lanes_at(problem: DesignProblem, rows: Array) -> JointLane:
    def one(row: Array) -> JointLane:
        candidate = problem.candidate(row)
        table, interference = problem.sums(candidate.holder)
        # The lane's first move brings the estimate: compiling it here too would double the wait.
        unknown = Estimate(jnp.ones(problem.partitions.bins), jnp.float32(0), jnp.float32(1e9))
        return JointLane(candidate, table, interference, unknown, jnp.float32(30))

    return jax.vmap(one)(rows)


def _anneal(
    problem: DesignProblem,
    lane: JointLane,
    chances: Array,
    cost_weight: Array,
    temperature: Array,
    haste: float,
) -> tuple[JointLane, tuple[Array, Estimate]]:
    """One lane's generation, and the best candidate on its way."""

    def energy(found: Estimate) -> Array:
        largest = found.utilizations.max() + 1e-9
        # The 16-norm: nodes just below the fullest matter too.
        norm = largest * jnp.sqrt(jnp.sqrt(jnp.sqrt(jnp.sqrt(((found.utilizations / largest) ** 16).mean()))))
        return jnp.log(norm + _MEAN_WEIGHT * found.utilizations.mean()) + cost_weight * found.cost

    def merit(found: Estimate) -> Array:
        value = jnp.log(found.utilizations.max() + 1e-9) + cost_weight * found.cost
        return jnp.where(found.violation > 0, 100 + found.violation, value)

    def move(carry: tuple[JointLane, Any], chance: Array) -> tuple[Any, None]:
        lane, (best_column, best) = carry
        candidate, ends, shift = _proposal(problem, lane, chance)
        rows = lane.table[ends] + jnp.stack([-shift, shift])
        interference = jnp.where(candidate.holder[None] == ends[0], rows[0], lane.interference)
        interference = jnp.where(candidate.holder[None] == ends[1], rows[1], interference)
        found = estimate(problem, candidate, interference)
        change = (energy(found) - energy(lane.found)) / temperature
        accepted = change + lane.penalty * (found.violation - lane.found.violation) <= -jnp.log(
            chance[-1] + 1e-9
        )
        kept = jax.tree.map(
            lambda new, old: jnp.where(accepted, new, old),
            (candidate, interference, found),
            (lane.candidate, lane.interference, lane.found),
        )
        table = lane.table.at[ends].add(accepted * jnp.stack([-shift, shift]), mode="promise_in_bounds")
        factor = jnp.exp(haste / 10 * ((kept[2].violation > 0) - _INFEASIBLE_SHARE))
        lane = JointLane(kept[0], table, kept[1], kept[2], jnp.clip(lane.penalty * factor, *_PENALTY_RANGE))
        better = merit(found) < merit(best)
        record = jax.tree.map(
            lambda new, old: jnp.where(better, new, old),
            (jnp.concatenate(candidate), found),
            (best_column, best),
        )
        return (lane, record), None

    return jax.lax.scan(move, (lane, (jnp.concatenate(lane.candidate), lane.found)), chances)[0]


def _proposal(problem: DesignProblem, lane: JointLane, chance: Array) -> tuple[Candidate, Array, Array]:
    """A neighbour; the two partitions that exchange tasks; and the interference that the second gains."""
    holder, host, rung, spare, ladder = lane.candidate
    tasks, partitions = problem.tasks, problem.partitions
    weights = _KINDS | {"spare": _KINDS["spare"] * (problem.chains is not None)}
    edges = jnp.cumsum(jnp.array(list(weights.values())))
    index = (chance[0] * edges[-1] >= edges).sum()
    kind = {name: index == number for number, name in enumerate(weights)}

    def below(draw: int, limit: Any) -> Array:
        return (chance[draw] * limit).astype(jnp.int32)

    def leaders(level: Any) -> Array:
        return jnp.arange(level.items) if level.leader is None else level.leader

    def any_bin(level: Any, item: Array) -> Array:
        if level.choices is None:
            return below(3, level.bins)
        return level.choices[item, below(3, level.choice_counts[item])]

    unit, host_unit = leaders(tasks), leaders(partitions)
    drawn = below(1, tasks.items)
    neighbour = problem.neighbours[drawn, below(2, problem.neighbours.shape[1])]
    task, other = (
        unit[drawn],
        unit[jnp.where(kind["follow"] & (neighbour != drawn), neighbour, below(2, tasks.items))],
    )
    source, destination = holder[task], holder[other]
    scatters = kind["scatter"]
    if tasks.allowed is not None:
        scatters |= (index <= list(weights).index("swap")) & ~tasks.allowed[task, destination]
    destination = jnp.where(scatters, any_bin(tasks, task), destination)
    moves_tasks = (index <= list(weights).index("merge")) & (source != destination)
    swaps, merges = kind["swap"] & ~scatters & moves_tasks, kind["merge"]
    leaving = moves_tasks & jnp.where(merges, holder == source, unit == task)
    new_holder = jnp.where(leaving, destination, jnp.where(swaps & (unit == other), source, holder))
    shift = moves_tasks * jnp.where(merges, lane.table[source], problem.interference[task])
    shift -= swaps * problem.interference[other]

    # The other moves take a partition at random, or, more often, one that holds tasks.
    every = jnp.arange(partitions.items)
    one = jnp.where(chance[4] < 0.25, below(5, partitions.items), source)
    two = jnp.where(chance[6] < 0.25, below(2, partitions.items), holder[other])
    target = jnp.where(kind["hosts"], host[two], any_bin(partitions, one))
    new_host = jnp.where((kind["host"] | kind["hosts"]) & (host_unit == host_unit[one]), target, host)
    new_host = jnp.where(kind["hosts"] & (host_unit == host_unit[two]), host[one], new_host)

    opens = moves_tasks & ((chance[4] < _NEW_RUNG_SHARE) | ~(holder == destination).any())
    wanted = jnp.where(opens, problem.natural_rung[task] - below(5, 3), rung[source] + below(5, 9) - 4)
    changed = every == jnp.where(opens, destination, jnp.where(kind["rung"], source, -1))
    new_rung = jnp.where(changed, jnp.clip(wanted, 0, problem.ladders.shape[1] - 1), rung)
    step = jnp.round((2 * chance[5] - 1) ** 3 * 32).astype(jnp.int32) - 1
    new_spare = jnp.where(kind["spare"] & (every == source), jnp.maximum(spare + step, 0), spare)
    node = host[source]
    choice = problem.ladder_choices[node, below(5, len(problem.ladders))]
    new_ladder = jnp.where(kind["ladder"] & (jnp.arange(len(ladder)) == node), choice, ladder)
    candidate = Candidate(new_holder, new_host, new_rung, new_spare, new_ladder)
    return candidate, jnp.stack([source, destination]), shift
