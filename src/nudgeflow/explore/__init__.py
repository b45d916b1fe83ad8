"""From problems to graded episodes: plainly, with a judge's interventions, from replayed prefixes, or with a mentor."""
