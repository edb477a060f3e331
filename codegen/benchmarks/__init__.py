"""Time models and kernels, alone or beside other programs."""
