"""`World` lies in `models`, where the samplers can reach it too."""

from nudgeflow.models.world import World

__all__ = ["World"]
