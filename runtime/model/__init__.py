"""A loaded model and its contexts."""
