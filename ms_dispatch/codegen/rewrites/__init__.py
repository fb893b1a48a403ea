"""The rewrites that serve only exports, as they save flash and RAM rather than time."""
