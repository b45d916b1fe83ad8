"""What a run shows to people: an HTML page and a Markdown summary, both plain functions of its results."""
