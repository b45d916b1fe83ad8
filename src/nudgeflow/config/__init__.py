"""Typed settings. Importing them loads nothing heavier than Pydantic."""
