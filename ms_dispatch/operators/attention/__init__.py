"""Attention, and the position embeddings that go with it."""

#: The ops that each module defines.
OPS = {
    "attention": "Attention ms_dispatch::FusedAttention",
    "cached": "ms_dispatch::CacheJoin ms_dispatch::CachedAttention",
    "linear_attention": "LinearAttention",
    "ragged": """
        ms_dispatch::PackTokens ms_dispatch::RaggedAttention ms_dispatch::TokenSpans
        ms_dispatch::UnpackTokens
    """,
    "rotary": "RotaryEmbedding",
    "windowed": "ms_dispatch::SoftmaxProduct ms_dispatch::WindowedAttention",
}
