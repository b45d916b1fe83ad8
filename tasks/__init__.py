"""Prefect tasks, and the executors that launch a stage."""
