"""Drops what one thread prints and logs."""

import contextlib
import logging
import sys
import threading
from collections.abc import Iterator
from typing import Any, TextIO


class _ForOthers:
    def __init__(self, stream: TextIO) -> None:
        self._stream, self._silent = stream, threading.get_ident()

    def write(self, text: str) -> int:
        return len(text) if threading.get_ident() == self._silent else self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def silence() -> Iterator[None]:
    silent = threading.get_ident()

    def is_of_others(record: logging.LogRecord) -> bool:
        return threading.get_ident() != silent

    out: Any = _ForOthers(sys.stdout)
    errors: Any = _ForOthers(sys.stderr)
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.redirect_stdout(out))
        stack.enter_context(contextlib.redirect_stderr(errors))
        for logger in logging.root, *logging.root.manager.loggerDict.values():
            if isinstance(logger, logging.Logger):
                logger.addFilter(is_of_others)
                stack.callback(logger.removeFilter, is_of_others)
        yield
