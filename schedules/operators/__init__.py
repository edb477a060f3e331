"""Operators other than matrix products and attention."""
