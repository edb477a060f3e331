"""Folders, safe writes, child processes and progress. Nothing here knows of kernels or models."""
