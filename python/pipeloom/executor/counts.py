"""The numbers that objects keep in attributes, and that a forward may move on."""

from collections.abc import Iterable
from typing import Any


def _has_moved(earlier: float, now: object) -> bool:
    return type(now) in (int, float) and now != earlier


class Counts:
    """The attributes of `holders` that are numbers, as they are now."""

    def __init__(self, holders: Iterable[Any]) -> None:
        named = ((holder, *entry) for holder in holders for entry in vars(holder).copy().items())
        self._entries = [entry for entry in named if type(entry[2]) in (int, float)]

    def moved(self) -> "Counts":
        """Those that are others by now, still with their earlier values."""
        return self._with((h, k, n) for h, k, n in self._entries if _has_moved(n, vars(h).get(k)))

    def now(self) -> "Counts":
        return self._with((h, k, vars(h).get(k, n)) for h, k, n in self._entries)

    def put_back(self) -> None:
        for holder, name, number in self._entries:
            put = type.__setattr__ if isinstance(holder, type) else object.__setattr__
            put(holder, name, number)

    def holders(self) -> list[Any]:
        return [holder for holder, _, _ in self._entries]

    def rises(self) -> list[tuple[Any, str, float]]:
        """Each holder and name whose number has moved since, and by how much."""
        return [(h, k, vars(h)[k] - n) for h, k, n in self.moved()._entries]

    @staticmethod
    def _with(entries: Iterable[tuple[Any, str, float]]) -> "Counts":
        counts = Counts(())
        counts._entries = list(entries)
        return counts
