"""The ways in which a command ends early without a bug."""


class UserError(ValueError):
    """Bad input. The message names the cause and the fix; the command line prints it and exits with 2."""


class Stopped(KeyboardInterrupt):
    """A signal asked the run to stop, and the workdir is ready to resume."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number
