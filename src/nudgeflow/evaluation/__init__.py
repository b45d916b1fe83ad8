"""Scores, intervals and the gate: plain functions of per-problem results."""
