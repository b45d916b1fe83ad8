"""Graders, which turn a response into a reward."""
