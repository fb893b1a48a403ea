"""Rewrites of typed graphs. Every module here is loaded when the first graph is planned."""
