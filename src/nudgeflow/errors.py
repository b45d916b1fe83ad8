"""The errors that users raise and catch, under their documented path."""

from nudgeflow.system.errors import FatalError, InputError

__all__ = ["FatalError", "InputError"]
