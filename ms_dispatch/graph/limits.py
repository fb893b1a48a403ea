"""The largest tensors that a plan may hold."""

MAX_RANK = 32
MAX_TENSOR_BYTES = 1 << 40
