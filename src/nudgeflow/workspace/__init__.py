"""The git and DVC repository that a user works in, with its datasets and their revisions."""
