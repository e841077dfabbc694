"""A schedule's actions in PyTorch's form, which a trainer may assign or edit in place."""

from collections.abc import Callable
from typing import Any

from pipeloom.analysis import validate
from pipeloom.schedule import Schedule

Order = dict[int, list[Any]]


def schedule_of_order(order: Order) -> Schedule:
    schedule = Schedule([order.get(rank, []) for rank in range(len(order))])
    validate(schedule).check()
    return schedule


class Orders:
    """The lists that a schedule has handed out or been given, by the attribute's name."""

    def __init__(self) -> None:
        # Each with what it held when it last agreed with the schedule.
        self._orders: dict[str, tuple[Order, Order]] = {}

    def get(self, name: str, make: Callable[[], Order]) -> Order:
        if name not in self._orders:
            self.agree(name, make())
        return self._orders[name][0]

    def assign(self, name: str, order: Order) -> None:
        self._orders[name] = order, {}

    def agree(self, name: str, order: Order) -> None:
        self._orders[name] = order, {rank: list(row) for rank, row in order.items()}

    def edited(self) -> tuple[str, Order] | None:
        """The one that is to be run from now on. As in PyTorch, that with messages comes first."""
        for name in ("pipeline_order_with_comms", "pipeline_order") if self._orders else ():
            order, agreed = self._orders.get(name, ({}, {}))
            if order != agreed:
                return name, order
        return None

    def clear(self) -> None:
        self._orders.clear()
