"""Tuning records: their file format, and where they are kept."""
