"""The generated library: loading it, and calling it on a thread pool."""
