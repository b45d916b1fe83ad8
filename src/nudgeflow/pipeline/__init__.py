"""The stage graph, its keys and its cache, and what runs one stage."""
