"""What every register tile is made of: the target's dot products, and prefetches."""
