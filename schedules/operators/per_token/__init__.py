"""Operators that compute each token by itself. A module defines the operator of its own name."""
