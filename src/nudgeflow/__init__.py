"""Retrain language models on a schedule, and promote them only on evidence."""
