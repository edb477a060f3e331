"""Operators whose work a C function hands out. A module defines the operator of its own name."""
