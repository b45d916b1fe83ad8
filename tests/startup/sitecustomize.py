"""Runs at the start of every Python that the tests launch. Collecting garbage is a third of the cost of a launch."""

import atexit
import gc

gc.set_threshold(100_000)  # importing makes many objects and little garbage
atexit.register(gc.freeze)  # the system frees them sooner
