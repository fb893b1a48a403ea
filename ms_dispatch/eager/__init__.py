"""Runs the eager calls of native kernels, each as a graph of one node."""

from ms_dispatch.eager.runner import KernelRunner

__all__ = ["KernelRunner"]
