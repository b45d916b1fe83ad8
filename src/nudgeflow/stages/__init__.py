"""The stage graph, its cache, and one thin module for each kind of stage."""
