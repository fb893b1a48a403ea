"""What a model may ask of the importer. docs/limits.md gives the reasons."""

#: Subgraphs and function calls inside one another, counted together.
MAX_NESTING = 30
#: Nodes, once every function call has been replaced by its body.
MAX_NODES = 2_000_000
#: The dense form of a sparse tensor, whose size the file's own does not bound.
MAX_SPARSE_BYTES = 2**31
#: The newest version of each of ONNX's domains whose meaning is known.
NEWEST_OPSETS = {"": 29, "ai.onnx.ml": 5}
