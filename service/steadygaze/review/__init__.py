"""Flagged uploads, kept for an operator to review."""
