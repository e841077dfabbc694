"""Decides when each of a rank's stages holds its whole weights, under FSDP2."""

import dataclasses
from collections import defaultdict, deque
from collections.abc import Sequence

from pipeloom._core import Action


@dataclasses.dataclass
class _Stay:
    """A stretch of a row for which a stage is unsharded."""

    stage: int
    first: int
    last: int
    # The first position at which there is room for it.
    room: int


def _stays(row: Sequence[Action], capacity: int) -> list[_Stay]:
    """When room is short, evicts the stage that is needed again latest."""
    needs = [[part.stage for part in action.parts if action.is_compute] for action in row]
    uses: defaultdict[int, deque[int]] = defaultdict(deque)
    for position, stages in enumerate(needs):
        for stage in stages:
            uses[stage].append(position)
    stays: list[_Stay] = []
    active: dict[int, _Stay] = {}
    for position, stages in enumerate(needs):
        for stage in stages:
            uses[stage].popleft()
            if stage not in active:
                room = 0
                # An overlapped pair needs both its stages, whatever the capacity.
                while len(active) >= capacity and (idle := sorted(active.keys() - set(stages))):
                    evicted = max(idle, key=lambda s: uses[s][0] if uses[s] else len(row))
                    room = max(room, active.pop(evicted).last + 1)
                if len(active) >= capacity:
                    room = position
                active[stage] = _Stay(stage, position, position, room)
                stays.append(active[stage])
            active[stage].last = position
    return stays


def add_unshards(row: Sequence[Action], capacity: int, lookahead: int) -> list[Action]:
    """Keeps at most `capacity` stages unsharded, and gathers for up to `lookahead` at a time."""
    stays = _stays(row, capacity)
    before: defaultdict[int, list[Action]] = defaultdict(list)
    for stay in stays:
        before[stay.last + 1].append(Action(f"{stay.stage}RESHARD"))
    start = 0
    for number, stay in enumerate(stays):
        start = max(start, stay.room, stays[max(0, number - lookahead + 1)].first)
        before[start].append(Action(f"{stay.stage}UNSHARD"))
    result: list[Action] = []
    for position, action in enumerate(row):
        result += before.get(position, ())
        result.append(action)
    return result + before[len(row)]
