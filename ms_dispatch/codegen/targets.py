"""The names of the built-in targets."""

PORTABLE, HOST, CORTEX_M = "portable", "host", "cortex-m"
