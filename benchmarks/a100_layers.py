"""The layers of the GPT that Yeung et al. timed on eight A100s, and each runtime's best plan."""

import dataclasses
import itertools
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

import pipeloom
from bench_estimate import PASSES, gpt
from pipeloom import Costs, LayerCosts, Schedule

RANKS, BLOCKS, PIECES, MEMORY = 8, 32, 16, 80 * 2**30


class Plan(NamedTuple):
    schedule: Schedule
    costs: Costs
    # Simulated, in milliseconds.
    step: float


def layers_of(run: dict[str, Any], pieces: int = 1, even: bool = False) -> LayerCosts:
    """`run` has four blocks on each rank. With `even` the two ends cost what no layer does.

    Memory, messages, the optimiser and the share of a backward that is W come from `estimate`.
    """
    config = gpt(BLOCKS, 3072, 24, run["vocab"], run["seq"])
    shaped: Any = pipeloom.estimate(config, run["seq"], output_pieces=pieces).layers

    def spread(stages: Sequence[float]) -> list[float]:
        middle = statistics.mean(stages[1:-1])
        first, last = (0 if even else max(0, each - middle) for each in (stages[0], stages[-1]))
        return [first, *[middle / 4] * BLOCKS, *[last / pieces] * pieces]

    backward = spread(run["backward_ms"])
    late = [
        whole * w / (i + w)
        for whole, i, w in zip(backward, shaped.backward_input, shaped.backward_weight, strict=True)
    ]
    layers: LayerCosts = dataclasses.replace(
        shaped,
        forward=spread(run["forward_ms"]),
        backward_input=[whole - w for whole, w in zip(backward, late, strict=True)],
        backward_weight=late,
    )
    return layers


def tuned(layers: LayerCosts, microbatches: int) -> Plan:
    result = pipeloom.tune(RANKS, microbatches, layers=layers, max_memory=f"{MEMORY}B")
    return Plan(result.schedule, result.costs, result.value)


def best_split(name: str, layers: LayerCosts, microbatches: int) -> Plan:
    """Gives each block to the rank with the least work, then moves one while any such move gains.

    A stage may be left empty, as Megatron's layouts allow.
    """
    schedule = pipeloom.generate(name, RANKS, microbatches)

    def plan(blocks: Sequence[int]) -> Plan:
        layout = "E" + "|".join("t" * count for count in blocks) + "L"
        costs = pipeloom.stage_costs(schedule, layers=layers, layout=layout)
        figures = pipeloom.simulate(schedule, costs)
        fits = max(figures.peak_memory) <= MEMORY
        return Plan(schedule, costs, figures.step if fits else float("inf"))

    times = [sum(each) for each in zip(*(getattr(layers, key) for key in PASSES), strict=True)]
    blocks, work = [0] * schedule.num_stages, [0.0] * RANKS
    work[schedule.placement[0]] += times[0]
    work[schedule.placement[-1]] += times[-1]
    for _ in range(BLOCKS):
        rank = work.index(min(work))
        blocks[min(schedule.stages_of(rank), key=blocks.__getitem__)] += 1
        work[rank] += times[1]
    while True:
        moves = [
            [count - (stage == giver) + (stage == taker) for stage, count in enumerate(blocks)]
            for giver, taker in itertools.permutations(range(len(blocks)), 2)
            if blocks[giver]
        ]
        best = min([blocks, *moves], key=lambda each: round(plan(each).step, 3))
        if best is blocks:
            return plan(blocks)
        blocks = best
