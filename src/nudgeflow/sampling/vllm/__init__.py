"""The vLLM engine: its server, and the client that speaks to it."""
