"""Puts any Function's Programs in the plan cache under a name, and takes them out again."""

import ms_dispatch as msd
from ms_dispatch.runtime.cache.entry import Entry
from ms_dispatch.runtime.cache.files import digest_of_file
from ms_dispatch.runtime.cache.flattening import flatten
from ms_dispatch.runtime.cache.function import CachedFunction
from ms_dispatch.runtime.cache.key import key_of

_FIRST = ("first",)


def save(function, name):
    entry = Entry(key_of(name))
    # An entry needs a model's file, and any will do.
    entry.describe({}, {__file__: digest_of_file(__file__)})
    pending = [(function, _FIRST)]
    for each, route in pending:
        for image in (executable.image for executable in each._executables):
            stored, weights = flatten(image, route, None)
            entry.write(stored, weights)
            pending += [(x, (stored["name"], at)) for at, x in enumerate(image.continuations)]


def load(name, threads=0):
    """A Function that runs what was saved, and refuses arguments that none of it serves."""

    def refuse(arguments):
        raise msd.DispatchError(f"no Program of {name} serves these inputs")

    entry = Entry(key_of(name))
    assert entry.read_model() and entry.read_plans()
    function = CachedFunction(refuse, threads, entry, _FIRST)
    function.load_first()
    return function
