"""The plan cache. A hit needs none of the packages that plan, nor even those that describe plans.

Import time is most of a small model's start, so only `flattening` imports those at once.
"""
