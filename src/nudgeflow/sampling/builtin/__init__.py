"""The built-in engine, for CPUs and for hosts without vLLM."""
