"""The exceptions that pipeloom raises."""


class Error(Exception):
    """`code` is the status code of the C++ library, such as "DEADLINE_EXCEEDED"."""

    def __init__(self, message: str, code: str = "INVALID_ARGUMENT") -> None:
        super().__init__(message)
        self.code = code


class ScheduleError(Error, ValueError):
    """A schedule, a file, costs or an option that cannot be used."""


class ExecutorError(Error, RuntimeError):
    """A failure of the executor, of its transport or of a peer."""


def _schedule_error(code: str, message: str) -> Exception:
    return ScheduleError(message, code)


def _write_error(code: str, message: str) -> Exception:
    return OSError(message)


def _executor_error(code: str, message: str) -> Exception:
    return ExecutorError(message, code)
