"""The operators that a model's step is made of, each declared once."""
