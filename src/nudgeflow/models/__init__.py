"""Loading a causal language model, running it over a tree of tokens, and the devices and ranks that it runs on."""
