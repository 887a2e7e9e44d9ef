"""Our own method: lanes of annealing, each with its own limit on utilization, that meet in an archive.

A run is a series of *rounds*. In each, every lane takes a member of the archive and a target next to it,
is heated, and cools. The first round is short and finds the front's extent; the last are short and polish.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_ima.algorithms.archive import Archive, empty_archive, offer, to_front
from jaxopt_ima.algorithms.base import Algorithm, Front
from jaxopt_ima.algorithms.draws import Draws, new_seed
from jaxopt_ima.algorithms.memetic.annealing import MOVES, anneal
from jaxopt_ima.algorithms.memetic.landscape import landscape
from jaxopt_ima.algorithms.memetic.lanes import Lanes, settle
from jaxopt_ima.algorithms.memetic.rounds import (
    Plan,
    aims,
    blind_targets,
    clusters,
    first_allocations,
    targets,
    traded,
)
from jaxopt_ima.problems.allocation import Problem
from jaxopt_ima.problems.arrays import product
from jaxopt_ima.problems.fitness import Scores, evaluate
from jaxsweep.pytree import traced

_SHORT_SHARE, _LONG_SHARE = 0.06, 0.6  # of the generations that are left, at most, for a round


class State(NamedTuple):
    seed: Array
    done: Array  # generations
    phase: Array  # of the round, from 0 to 1
    length: Array  # of the round, in generations
    leader: Array | None  # `Problem.leader` for the round
    plan: Plan
    lanes: Lanes
    archive: Archive


class Memetic(Algorithm):
    """`population_size` lanes, each of which tries 128 moves a generation.

    A move weighs all the swaps of one item, so a generation takes time in proportion to lanes × (items +
    bins), and the state holds about 3 × lanes × bins × items integers. On a CPU, few lanes and many
    generations do best; `solve` picks both to suit the system.
    """

    hot: float = traced(1.0, above=0)  # the first and last temperature, in typical costs of a move
    cold: float = traced(0.05, above=0)
    haste: float = traced(0.25, above=0, high=10)  # how fast the penalties' weights change
    patience: float = traced(2.0, above=0)  # a round lasts at most this many times items² moves
    clustered: float = traced(0.5, low=0, high=1)  # the share of rounds that move whole clusters
    trades: float = traced(0.3, low=0, high=1)  # the share of lanes in which two bins first trade contents

    def init(self, key: Array, problem: Problem) -> State:
        # The first round fills in the lanes; building them here too would compile that twice.
        starts = jnp.zeros((self.population_size, problem.items), jnp.int32)
        with jax.enable_x64(False):
            shapes = jax.eval_shape(lambda: settle(landscape(problem), starts))
        lanes = jax.tree.map(lambda values: jnp.zeros(values.shape, values.dtype), shapes)
        archive, one = empty_archive(self.archive_size, problem.items), jnp.float32(1)
        leader = jnp.zeros(problem.items, jnp.int32) if len(problem.delays) else problem.leader
        return State(
            new_seed(key), jnp.int32(0), one, one, leader, Plan(*[lanes.away_weight] * 4), lanes, archive
        )

    def step(self, state: State, problem: Problem) -> State:
        narrow = jax.tree.map(lambda number: jnp.asarray(number).astype(jnp.float32), self)
        with jax.enable_x64(False):  # the lanes pack their fields into 32 bits
            return narrow._step(state, problem)

    def _step(self, state: State, problem: Problem) -> State:
        draws = Draws(state.seed, state.done)
        state = jax.lax.cond(state.phase >= 1, lambda: self._new_round(state, problem, draws), lambda: state)
        land = landscape(problem.replace(leader=state.leader))
        left = self.generations - state.done
        pace = jnp.maximum(1 / state.length, jnp.where(left > 0, (1 - state.phase) / left, 0))
        phase = jnp.where(state.phase + pace > 1 - 1e-6, 1, state.phase + pace)

        plan = state.plan
        cooled = plan.start + product(1 - plan.start, phase)
        # Once the few large delays are saved, the small ones that remain set the scale.
        cold = self.cold * jnp.minimum((state.lanes.cost + 1) / (problem.items * land.cost_step), 1)
        heat = plan.warmth * self.hot * jnp.exp(cooled * jnp.log(cold / self.hot))
        target, care = aims(plan, state.archive)
        lanes, found = anneal(
            draws, land, state.lanes, state.archive, target, care, heat, cooled, plan.haste * self.haste
        )
        archive = offer(state.archive, found.T, evaluate(problem, found.T))
        return state._replace(done=state.done + 1, phase=phase, lanes=lanes, archive=archive)

    def front(self, state: State, problem: Problem) -> Front:
        weighed = self.population_size * MOVES * (problem.items + problem.bins)
        return to_front(state.archive, problem, state.done * jnp.float32(weighed))

    def adopt(self, state: State, guests: Archive) -> State:
        """Take in what a run on another island has found."""
        violation = jnp.where(jnp.isfinite(guests.cost), guests.violation, jnp.inf)
        scores = Scores(guests.utilization, guests.cost, violation[None])
        return state._replace(archive=offer(state.archive, guests.members, scores))

    def _new_round(self, state: State, problem: Problem, draws: Draws) -> State:
        archive, shape = state.archive, (self.population_size, 1)
        first, left = state.done == 0, self.generations - state.done
        spread = (jnp.arange(shape[0])[:, None] + draws.uniform(shape)) / shape[0]
        target, member = targets(draws, archive, spread)
        leader, units, short = problem.leader, jnp.float32(problem.items), first
        if len(problem.delays):
            coarse, index = (draws.uniform(()) < self.clustered) & ~first, jnp.arange(problem.items)
            model = member[shape[0] - 1 - draws.below((), shape[0] // 2)]  # from the cheaper half
            bound = clusters(draws, problem, archive.members[:, model], archive.cost[model])
            leader = jnp.where(coarse, bound, index if leader is None else leader)
            member, units = jnp.where(coarse, model, member), (leader == index).sum(dtype=jnp.float32)
            short |= coarse
        land, starts = landscape(problem.replace(leader=leader)), archive.members[:, member].T

        longest = self.patience * jnp.maximum(units, 16) ** 2 / MOVES
        share = jnp.where(short, _SHORT_SHARE, _LONG_SHARE) * jnp.where(left > 0, left, state.done)
        length = jnp.maximum(jnp.minimum(longest, share), 2)
        # A trade needs a whole round to pay off.
        trades = (draws.uniform(shape) < self.trades) & (share > longest)
        starts = jnp.where(trades, traded(draws, land, starts), starts)
        starts = jnp.where(first, first_allocations(draws, problem, shape[0]).T, starts)
        # A round too short to find again what the archive holds is heated less.
        coolest = jnp.where(4 * length > jnp.minimum(longest, state.done), 0.6, 0.9)
        plan = Plan(
            jnp.where(archive.violation > 0, blind_targets(land, spread), target),
            jnp.where(first, 0, coolest) * draws.uniform(shape),
            jnp.exp2(2 * draws.uniform(shape) - 1),
            jnp.exp2(4 * draws.uniform(shape) - 2),
        )
        return state._replace(
            phase=jnp.float32(0), length=length, leader=leader, plan=plan, lanes=settle(land, starts)
        )


def seconds_a_generation(lanes: int, items: int, bins: int) -> float:
    """Nominal ones, on one core of a CPU."""
    return MOVES * (4e-6 + 7e-9 * lanes * (items + bins + 16))
