"""Prints a captured function as one C function, whose sizes are those of each run."""
