"""Formats, targets, and operators as scheduled tensor expressions."""
