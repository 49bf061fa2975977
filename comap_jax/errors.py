"""The error that separates a user's mistake from a bug."""


class UserError(ValueError):
    """Bad input. The message names the cause and the fix; the command line prints it and exits with 2."""
