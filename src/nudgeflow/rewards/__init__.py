"""Graders for math, code and dialogue."""
