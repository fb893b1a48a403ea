"""Proves that no output depends on padding, and restates a graph for the real tokens alone."""
