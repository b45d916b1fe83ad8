"""Retrain language models on a schedule, and promote them only on evidence."""

from nudgeflow.compat import serve_old_paths

serve_old_paths()
