"""Where a stage runs: in a child process, in a container, or on a work pool."""
