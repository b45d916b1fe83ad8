"""How a command ends, whether a user typed it or an executor started it."""

import os
import signal
import sys
from collections.abc import Callable

from nudgeflow.system.errors import FatalError, InputError, disk_was_full, refused_access


def exit_status(command: Callable[[], int | None]) -> int:
    """Run the command. A failure that the user can mend is told in a sentence, with no traceback."""
    try:
        return command() or 0
    except (InputError, FatalError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print("Stopped. The same command takes up where this one left off.", file=sys.stderr)
        return 1
    except BrokenPipeError:  # as in `nudgeflow data show FILE | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except Exception as error:
        if refusal := refused_access(error):
            print(f"error: {refusal}", file=sys.stderr)
            return 1
        if not disk_was_full(error):
            raise
        print("error: a disk is full. Make room (see `nudgeflow gc`); the same command then resumes.", file=sys.stderr)
        return 1


def exit_on_sigterm() -> None:
    """So that the process tidies up; and a container's first process would ignore the signal otherwise."""
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
