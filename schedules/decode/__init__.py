"""Vector code that reads and writes a format, derived from its description. A lane is a row."""
