"""Advantages, policy losses and guidance terms, as pure functions of tensors.

Shapes: B responses, T tokens, G rollouts of one prompt, V vocabulary.
"""

from nudgeflow.objectives.base import LossInputs, LossOutput, Totals

__all__ = ["LossInputs", "LossOutput", "Totals"]
