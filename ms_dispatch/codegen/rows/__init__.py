"""Saves RAM by making images a band of rows at a time, with no product computed twice.

`cuts` finds the tasks that can be run so, `stages` lets neighbours among them take turns, and
`choice` picks the stages that lower the arena.
"""
