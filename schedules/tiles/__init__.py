"""The settings of the schedules, their defaults, and the values that the tuner may try."""
