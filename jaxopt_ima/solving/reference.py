"""Levels for studies, which search one at a time and must still not call a system feasible that isn't."""

import dataclasses

from jaxopt_ima.solving.choice import allocation_of
from jaxopt_ima.solving.coupling import Coupling
from jaxopt_ima.solving.solver import solve
from jaxopt_ima.spec.level import LEVELS, Level, kinds_of
from jaxopt_ima.spec.system import System


def levels_within_design(system: System) -> dict[str, Level]:
    """The system's levels by name. Where they depend on each other, each is held to `solve`'s design.

    Tasks then get that design's windows, and replicas stay on its nodes. Partitions keep its replicas apart,
    and avoid the nodes on which its tasks are late even in whole windows. If `solve` finds no design,
    nothing is allowed anywhere. Chains and messages count only towards that.
    """
    if not (system.tasks and system.nodes):
        return {kind: LEVELS[kind].build(system) for kind in kinds_of(system)}
    coupling = Coupling(system)
    levels = [coupling.tasks, coupling.nodes]
    tied = not coupling.independent or system.chains
    if tied and (solution := solve(0, system)).feasible:
        tasks, nodes = (level.indexed(allocation_of(solution)[level.kind]) for level in levels)
        held = coupling.tasks_for(nodes, coupling.replica_placing(nodes, tasks))
        levels = [held or coupling.tasks, coupling.nodes_for([tasks])]
    elif tied:
        closed = [((False,) * len(level.bins),) * len(level.items) for level in levels]
        levels = [dataclasses.replace(level, allowed=rows) for level, rows in zip(levels, closed)]
    return {level.kind: level for level in levels}
