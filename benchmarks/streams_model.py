"""Two models of a step on streams, for bench_streams.py: with no queues, and PyTorch's."""

import dataclasses
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

import pipeloom
from pipeloom.bridge import torch_order
from torch.distributed.pipelining.schedules import _add_send_recv

# The length of each compute action, such as "0F3".
Times = dict[str, float]
# The stage that sends, the one that receives, and the microbatch.
Message = tuple[int, int, int]


@dataclasses.dataclass(frozen=True)
class Compute:
    name: str
    # What it takes from another rank.
    input: Message | None
    # What the other half of its pair takes, if it is the first half.
    later_input: Message | None = None


@dataclasses.dataclass(frozen=True)
class Transfer:
    message: Message
    peer: int
    sends: bool


Rows = list[list[Compute | Transfer]]


def pytorch_rows(schedule: pipeloom.Schedule) -> Rows:
    """The schedule's compute, with the messages where PyTorch places them."""
    rank_of = schedule.placement

    def convert(action: Any) -> Compute | Transfer:
        kind, stage = action.computation_type.value, action.stage_index
        ahead = 1 if kind.endswith("F") else -1
        if kind.startswith("SEND"):
            message = stage, stage + ahead, action.microbatch_index
            return Transfer(message, rank_of[stage + ahead], True)
        source = stage - ahead
        message = source, stage, action.microbatch_index
        if kind.startswith("RECV"):
            return Transfer(message, rank_of[source], False)
        remote = kind != "W" and 0 <= source < len(rank_of) and rank_of[source] != rank_of[stage]
        return Compute(str(action), message if remote else None)

    def unpair(action: Any) -> list[Compute | Transfer]:
        first, *rest = map(convert, action.sub_actions or [action])
        if rest and isinstance(first, Compute) and isinstance(rest[0], Compute):
            first = dataclasses.replace(first, later_input=rest[0].input)
        return [first, *rest]

    placed = _add_send_recv(torch_order(schedule), rank_of.__getitem__, schedule.num_stages)
    return [[part for each in placed[rank] for part in unpair(each)] for rank in range(len(placed))]


def _run(
    rows: Rows,
    times: Times,
    arrivals: dict[Message, float],
    post: Callable[[int, Transfer, float], None],
    whole_pairs: bool,
) -> float:
    """Runs each rank's compute in order. `post` is told when its compute stream gets that far."""
    left = [deque(row) for row in rows]
    clocks = [0.0] * len(rows)
    while any(left):
        before = sum(map(len, left))
        for rank, row in enumerate(left):
            while row:
                head = row[0]
                if isinstance(head, Transfer):
                    post(rank, head, clocks[rank])
                else:
                    later = head.later_input if whole_pairs else None
                    inputs = [each for each in (head.input, later) if each is not None]
                    if any(each not in arrivals for each in inputs):
                        break
                    start = max([clocks[rank], *(arrivals[each] for each in inputs)])
                    clocks[rank] = start + times[head.name]
                row.popleft()
        if sum(map(len, left)) == before:
            raise RuntimeError("the model deadlocks")
    return max(clocks)


def ideal_step(rows: Rows, times: Times, comm: float) -> float:
    """The rule of `simulate`, for actions that each have a length of their own."""
    arrivals: dict[Message, float] = {}

    def post(rank: int, transfer: Transfer, now: float) -> None:
        if transfer.sends:
            arrivals[transfer.message] = now + comm

    return _run(rows, times, arrivals, post, whole_pairs=True)


def pytorch_step(rows: Rows, times: Times, comm: float) -> float:
    """Each pair of ranks has a stream, on which a call first waits for the compute stream."""
    arrivals: dict[Message, float] = {}
    posted: defaultdict[tuple[int, int], deque[tuple[Message, float]]] = defaultdict(deque)
    free: defaultdict[frozenset[int], float] = defaultdict(float)

    def post(rank: int, transfer: Transfer, now: float) -> None:
        theirs = posted[transfer.peer, rank]
        if not theirs:
            posted[rank, transfer.peer].append((transfer.message, now))
            return
        message, since = theirs.popleft()
        assert message == transfer.message
        pair = frozenset((rank, transfer.peer))
        free[pair] = arrivals[message] = max(free[pair], now, since) + comm

    return _run(rows, times, arrivals, post, whole_pairs=False)
