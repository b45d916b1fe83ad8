"""What a method chooses: how episodes become samples, which loss trains on them, and what guides it."""

from nudgeflow.algorithms.base import Algorithm, Batch

__all__ = ["Algorithm", "Batch"]
