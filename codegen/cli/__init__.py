"""The command line: commands, options, and terminal input and output."""
