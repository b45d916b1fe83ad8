"""Episodes for an action policy to imitate: our Parquet, importers for other formats, and their checks."""
