"""The registry of rewrites as users see it: with every module loaded."""

from ms_dispatch.fusion import patterns, rewriting

for _module in patterns.MODULES:
    rewriting.load(_module)

rewrites = rewriting.registry
