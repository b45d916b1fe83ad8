"""Runs the command in its arguments out of reach of the terminal's signals. It gets SIGTERM if its parent dies."""

import os
import signal
import sys

from nudgeflow.system.processes import die_with_parent

if __name__ == "__main__":
    os.setsid()
    die_with_parent(signal.SIGTERM)
    os.execvp(sys.argv[1], sys.argv[1:])
