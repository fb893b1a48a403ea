"""Plans the segments of captured functions."""
