"""Episodes in which a language model calls tools, and the places where those tools run."""
