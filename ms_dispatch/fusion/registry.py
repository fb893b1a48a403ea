"""The registry of graph-kernel builders."""

from ms_dispatch.dispatch import Registry

builders = Registry("graph builders", ("device", "dynamic"))
