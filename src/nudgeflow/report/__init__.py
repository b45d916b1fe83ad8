"""What a run shows to people: an HTML page and a Markdown summary, both plain functions of its results."""

from nudgeflow.report.markdown import markdown_summary

__all__ = ["markdown_summary"]
