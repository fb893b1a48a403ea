# cython: auto_pickle=False, freethreading_compatible=True
"""Writes objects as the JSON rows that `encoding` describes."""

cimport cython

from json.encoder import encode_basestring_ascii


@cython.final
cdef class _Row:
    """An object whose row is being written."""

    cdef object item, parts
    cdef list words
    cdef Py_ssize_t done
    cdef _Row parent


@cython.final
cdef class RowWriter:
    """`take_apart(item)` gives the name of its kind and its parts, for all but plain tuples and
    `records`. For each class of those, that has a function which gives the parts.

    Equal instances of `values` share a row, as their identity means nothing.
    """

    cdef object take_apart
    cdef dict records
    cdef tuple values
    cdef list rows
    #: What refers to a row: by its object's id, and for `values` by its text.
    cdef dict by_id, by_text
    #: Every object that was met, so that its id stays its own.
    cdef list held

    def __init__(self, take_apart, dict records, tuple values):
        self.take_apart, self.values = take_apart, values
        self.records = {kind: (f'"{kind.__name__}"', parts) for kind, parts in records.items()}
        self.rows, self.by_id, self.by_text, self.held = [], {}, {}, []

    def text(self):
        return f"[{','.join(self.rows)}]".encode()

    def add(self, root):
        """Works with a stack, as buffers and dims can lie on each other as deep as a graph is."""
        cdef _Row row = self.begin(root, None)
        while row is not None:
            if row.done == len(row.parts):
                word, row = self.finish(row), row.parent
            else:
                part = row.parts[row.done]
                row.done += 1
                word = self.word_for(part)
                if word is None:
                    row = self.begin(part, row)
                    continue
            if row is not None:
                row.words.append(word)

    cdef str word_for(self, part):
        """None for an object that has no row yet."""
        if type(part) is int:
            return str(part)
        if type(part) is str:
            return encode_basestring_ascii(part)
        if type(part) is bool:
            return "true" if part else "false"
        return "null" if part is None else self.by_id.get(<size_t><void*>part)

    cdef _Row begin(self, item, _Row parent):
        cdef _Row row = _Row.__new__(_Row)
        self.held.append(item)
        row.item, row.parent = item, parent
        if type(item) is tuple:
            row.words, row.parts = ['"tuple"'], item
        elif (record := self.records.get(type(item))) is not None:
            row.words, row.parts = [record[0]], record[1](item)
        else:
            kind, row.parts = self.take_apart(item)
            row.words = [f'"{kind}"']
        return row

    cdef str finish(self, _Row row):
        text = f"[{','.join(row.words)}]"
        cdef bint is_value = isinstance(row.item, self.values)
        reference = self.by_text.get(text) if is_value else None
        if reference is None:
            reference = f"[{len(self.rows)}]"
            self.rows.append(text)
            if is_value:
                self.by_text[text] = reference
        self.by_id[<size_t><void*>row.item] = reference
        return reference
