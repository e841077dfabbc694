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


# The library's messages name its options as C++ does.
_PYTHON_NAMES = {
    "Shapes::kDynamic": 'shapes="dynamic"',
    "ForgetShapes()": "forget_shapes()",
    "StepOptions::token_count": "token_count",
    "Reduction::kSum or kPerToken": 'reduction="sum" or "per_token"',
    "Reduction::kPerToken": 'reduction="per_token"',
    "Schedule::skips": "the schedule's skips",
    "call Evaluate": "call evaluate()",
}


def _schedule_error(code: str, message: str) -> Exception:
    return ScheduleError(message, code)


def _write_error(code: str, message: str) -> Exception:
    return OSError(message)


def _executor_error(code: str, message: str) -> Exception:
    for name, python_name in _PYTHON_NAMES.items():
        message = message.replace(name, python_name)
    return ExecutorError(message, code)
