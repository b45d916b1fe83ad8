"""The code is in run.py, because a spawned process cannot import a package's `__main__`."""

from benchmarks.gpu.run import main

if __name__ == "__main__":
    main()
