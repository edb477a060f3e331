"""The parts that an architecture is written with."""
