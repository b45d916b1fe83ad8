"""The failures that a retry cannot mend. Any other exception counts as transient."""


class InputError(Exception):
    """Bad settings or data. The message names the file, row or key, and the remedy. Exit status 2."""


class FatalError(Exception):
    """A failure that would recur on every attempt, such as a non-finite loss. Exit status 1."""
