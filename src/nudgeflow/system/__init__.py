"""Helpers for files, processes, commands, plugins and batching, which any other package may use."""
