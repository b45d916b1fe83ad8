"""A teacher answers the rows that have no target."""
