"""Jinja2 templates for the C around the generated kernels."""
