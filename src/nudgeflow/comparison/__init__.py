"""What `nudgeflow compare` runs, and what it makes of the results. The flow is flows/compare.py."""
