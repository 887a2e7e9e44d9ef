"""Seeded systems that leave every budget to be derived, with messages and chains, around a planted design."""

import itertools
import math
import random
from typing import Any

from jaxopt_ima.spec.design import Design
from jaxopt_ima.spec.system import System
from jaxsweep.errors import InputError

Row = dict[str, Any]

PERIODS = (10, 20, 25, 40, 50, 100, 200)  # in ms: usual rates in avionics, and not all harmonic
TICK = SWITCH = 0.05
TASKS_PER_CHAIN, CHAIN_LENGTHS, CHAIN_MARGIN = 20, (3, 4), 1.1  # the last is over the planted latency
LOCAL_SHARE = 0.7  # of the messages that stay in a planted partition
SHRINK = 0.95  # of the execution times on a node whose planted design overflows, until it fits


def planted_unsized(
    draw: random.Random, tasks: int, partitions: int, nodes: int, slack: float
) -> tuple[Row, Row]:
    """The content of a system file without rules, and its planted allocation."""
    holders = {f"t{index + 1}": f"p{index % partitions + 1}" for index in range(tasks)}
    holders = dict(zip(holders, draw.sample(list(holders.values()), tasks)))
    hosts = {f"p{index + 1}": f"n{index % nodes + 1}" for index in range(partitions)}
    rows: list[Row] = [{"name": name, "wcet": 0, "period": draw.choice(PERIODS)} for name in holders]
    system: Row = {"version": 2, "units": {"time": "ms"}, "tasks": rows}
    system["partitions"] = [{"name": name} for name in hosts]
    system["nodes"] = [{"name": f"n{index + 1}", "tick": TICK, "switch": SWITCH} for index in range(nodes)]
    allocation = {"tasks": holders, "partitions": hosts}

    weights = {name: draw.uniform(1, 4) for name in holders}
    totals = dict.fromkeys(hosts.values(), 0.0)
    for name, weight in weights.items():
        totals[hosts[holders[name]]] += weight
    loads = dict.fromkeys(totals, 1 - slack)
    while True:
        for row in rows:
            node = hosts[holders[row["name"]]]
            share = loads[node] * weights[row["name"]] / totals[node]
            row["wcet"] = max(math.floor(1000 * share * row["period"]), 1) / 1000
        design = Design(System.model_validate(system), allocation)
        late = {hosts.get(fault.bin or "", fault.bin) for fault in design.violations}
        if not late or min(loads.values()) < (1 - slack) / 4:
            break
        loads = {node: load * SHRINK if node in late else load for node, load in loads.items()}
    if late:
        raise InputError("so many partitions can't share a node: their switches leave too little time")

    names, peers = list(holders), dict[str, list[str]]()
    for name, holder in holders.items():
        peers.setdefault(holder, []).append(name)
    chains = [
        draw.sample(names, min(draw.choice(CHAIN_LENGTHS), tasks))
        for _ in range(-(-tasks // TASKS_PER_CHAIN))
    ]
    pairs = [pair for chain in chains for pair in itertools.pairwise(chain)]
    pairs += [
        (name, draw.choice(peers[holders[name]] if draw.random() < LOCAL_SHARE else names)) for name in names
    ]
    delays = {pair: draw.randint(1, 20) / 10 for pair in pairs if pair[0] != pair[1]}
    system["messages"] = [{"from": a, "to": b, "delay": delay} for (a, b), delay in delays.items()]
    system["chains"] = [
        {"name": f"c{index + 1}", "tasks": chain, "deadline": 10**6} for index, chain in enumerate(chains)
    ]
    latencies = Design(System.model_validate(system), allocation).chains
    for row in system["chains"]:
        row["deadline"] = math.ceil((latencies[row["name"]] or 0) * CHAIN_MARGIN)
    return system, allocation
