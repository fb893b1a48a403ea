"""A limit on the memory of a process that a test has started."""

from pathlib import Path


def cap_memory(spare_bytes):
    """Lets the process map this much more; but not under a sanitizer, which maps terabytes."""
    import resource  # Windows has none, and imports this module all the same.

    if "san.so" in Path("/proc/self/maps").read_text():
        return
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + spare_bytes, resource.RLIM_INFINITY))
