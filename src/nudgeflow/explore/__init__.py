"""How a group of rollouts is made: plainly, with a judge's interventions, from replayed prefixes, or with a mentor."""
