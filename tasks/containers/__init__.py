"""The `docker` executor."""
