# cython: auto_pickle=False, freethreading_compatible=True
"""The hot paths: a registry's lookup and an op's call. All that is rare is left to Python.

The parts make one module, so that their calls of each other are inlined. Their order is free.
With no GIL, an attribute that can be replaced is read and written under its object's Lock, and
the old value is freed outside it.
"""

cimport numpy as cnp

cnp.import_array()

include "_dispatcher.pxi"
include "_forwarder.pxi"
include "_index.pxi"
include "_lookup.pxi"
include "_route.pxi"
include "_scope.pxi"
include "_shortcut.pxi"
