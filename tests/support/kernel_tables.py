"""Reads a table of kernels in a library that a test has built."""

import ctypes


class Descriptor(ctypes.Structure):
    """The start of an MsdKernel."""

    _fields_ = (("version", ctypes.c_uint32), ("size", ctypes.c_uint32), ("name", ctypes.c_char_p))


def kernels_in(library, table):
    """The name and the address of each."""
    entry = Descriptor.in_dll(library, table)
    while entry.name:
        yield entry.name.decode(), ctypes.addressof(entry)
        entry = Descriptor.from_address(ctypes.addressof(entry) + entry.size)
