"""Finding the fastest tiles for a machine, and remembering them."""
