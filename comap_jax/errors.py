"""The ways in which a command ends early without a bug."""

import difflib
import re
from collections.abc import Sequence

#: By name, so that no client is imported. httpx has the second, aiohttp the next two, and gcsfs's 502 is the last.
_NO_ANSWER = {"TimeoutError", "TimeoutException", "ClientConnectionError", "ClientPayloadError", "ProxyError"}
#: TensorStore, which reads and writes checkpoints, passes on only words.
_OUT_OF_RETRIES = re.compile(r"All \d+ retry attempts failed")


class UserError(ValueError):
    """Bad input. The message names the cause and the fix; the command line prints it and exits with 2."""


class PassingFault(UserError):
    """A server was busy or silent for longer than its client retries. The command line exits with 75."""


class Stopped(KeyboardInterrupt):
    """A signal asked the run to stop, and the workdir is ready to resume."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number


def passing_fault(error: BaseException | None) -> PassingFault | None:
    """The 408, 429, 5xx or time-out that lies behind an error, if one does."""
    if error is None or isinstance(error, PassingFault):
        return error
    status = getattr(getattr(error, "response", None), "status_code", None) or getattr(error, "code", None)
    busy = isinstance(status, int) and (status in (408, 429) or 500 <= status < 600)
    silent = any(kind.__name__ in _NO_ANSWER for kind in type(error).__mro__)
    if busy or silent or (not isinstance(error, UserError) and _OUT_OF_RETRIES.search(str(error))):
        return PassingFault(f"A server is busy or does not answer ({type(error).__name__}: {str(error)[:300]}).")
    return passing_fault(error.__cause__)


def suggest(name: str, known: Sequence[str]) -> str:
    """The end of a message about a name that is not known."""
    if close := difflib.get_close_matches(name, known, n=1):
        return f" Did you mean {close[0]}?"
    return f" Choose from: {', '.join(known)}." if known else " It has no settings at all."
