"""Judges: they find the first bad step of a response in progress, and write what should stand there."""

from nudgeflow.explore.judges.base import Case, Judge, Verdict

__all__ = ["Case", "Judge", "Verdict"]
