"""Attention, and the position embeddings that go with it."""

#: The ops that each module defines.
OPS = {
    "attention": "Attention ms_dispatch::FusedAttention",
    "linear_attention": "LinearAttention",
    "rotary": "RotaryEmbedding",
}
