"""A decoder with the sizes of SmolLM2-135M, in the forms that its peers read.

Its weights are random: the time of a step does not depend on them.
"""

import numpy as np
import onnx

from bench.corpus import CACHE
from tests.support.models import model_proto, node

LAYERS, HEADS, KV_HEADS, WIDTH, HIDDEN, VOCABULARY, CONTEXT = 30, 9, 3, 64, 1536, 49152, 2048
FEATURES, BLOCK = HEADS * WIDTH, 32
PARTS = [f"{layer}.{part}" for layer in range(LAYERS) for part in ("key", "value")]
STATE = {f"present.{part}": f"past_key_values.{part}" for part in PARTS}
_random = np.random.default_rng(0)


def _noise(*shape):
    return _random.standard_normal(shape, np.float32) / 32


class _Writer:
    def __init__(self, is_packed):
        self.is_packed, self.nodes, self.weights = is_packed, [], {}

    def name(self, x):
        if isinstance(x, str):
            return x
        self.weights[name := f"w{len(self.weights)}"] = np.asarray(x)
        return name

    def add(self, op, *inputs, outputs=None, **attributes):
        outputs = outputs or [f"t{len(self.nodes)}"]
        self.nodes.append(node(op, [*map(self.name, inputs)], outputs, **attributes))
        return outputs[0]

    def linear(self, x, rows, depth=FEATURES, **outputs):
        if not self.is_packed:
            return self.add("MatMul", x, _noise(depth, rows), **outputs)
        codes = _random.integers(0, 256, (rows, depth // BLOCK, BLOCK // 2), np.uint8)
        form = {"N": rows, "K": depth, "bits": 4, "block_size": BLOCK, "accuracy_level": 4}
        scales = _noise(rows, depth // BLOCK) / 4
        return self.add("com.microsoft::MatMulNBits", x, codes, scales, **form, **outputs)

    def norm(self, x):
        return self.add("SimplifiedLayerNormalization", x, np.ones(FEATURES, np.float32))


def onnx_model(is_packed):
    """As onnxruntime-genai's builder writes it, at int4 or at fp32."""
    path = CACHE / f"decoder-{'int4' if is_packed else 'fp32'}.onnx"
    if path.exists():
        return path
    g = _Writer(is_packed)
    seen = g.add("ReduceSum", "attention_mask", [1], keepdims=0)
    last = g.add("Cast", g.add("Sub", seen, [1]), to=onnx.TensorProto.INT32)
    total = g.add("Gather", g.add("Shape", "attention_mask"), 1)
    total = g.add("Cast", total, to=onnx.TensorProto.INT32)
    angles = _noise(CONTEXT, WIDTH // 2)
    shared = last, total, g.name(np.cos(angles)), g.name(np.sin(angles))
    x = g.add("Gather", _noise(VOCABULARY, FEATURES), "input_ids")
    for layer in range(LAYERS):
        presents = [f"present.{layer}.key", f"present.{layer}.value"]
        y = g.add(
            "com.microsoft::GroupQueryAttention",
            *(g.linear(g.norm(x), (HEADS + 2 * KV_HEADS) * WIDTH), "", ""),
            *(*map(STATE.get, presents), *shared),
            outputs=[f"attended{layer}", *presents],
            num_heads=HEADS,
            kv_num_heads=KV_HEADS,
            do_rotary=1,
        )
        x = g.add("Add", x, g.linear(y, FEATURES))
        normal = g.norm(x)
        gate, up = g.linear(normal, HIDDEN), g.linear(normal, HIDDEN)
        y = g.add("Mul", g.add("Mul", gate, g.add("Sigmoid", gate)), up)
        x = g.add("Add", x, g.linear(y, FEATURES, HIDDEN))
    g.linear(g.norm(x), VOCABULARY, outputs=["logits"])
    inputs = {
        "input_ids": (np.int64, ["batch", "new"]),
        "attention_mask": (np.int64, ["batch", "total"]),
        **dict.fromkeys(STATE.values(), (np.float32, ["batch", KV_HEADS, "past", WIDTH])),
    }
    CACHE.mkdir(parents=True, exist_ok=True)
    onnx.save(model_proto(g.nodes, inputs, g.weights, ["logits", *STATE]), path)
    return path


def gguf_model():
    """The same sizes for llama.cpp, in Q4_0."""
    import gguf

    path, kind = CACHE / "decoder-q4_0.gguf", gguf.GGMLQuantizationType.Q4_0
    if path.exists():
        return path
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("no_vocab")
    writer.add_vocab_size(VOCABULARY)
    writer.add_block_count(LAYERS)
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(FEATURES)
    writer.add_feed_forward_length(HIDDEN)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    rows = {"attn_q": FEATURES, "attn_k": KV_HEADS * WIDTH, "attn_v": KV_HEADS * WIDTH}
    rows |= {"attn_output": FEATURES, "ffn_gate": HIDDEN, "ffn_up": HIDDEN}
    shapes = {name: (count, FEATURES) for name, count in rows.items()}
    shapes |= {"ffn_down": (FEATURES, HIDDEN), "attn_norm": (FEATURES,), "ffn_norm": (FEATURES,)}
    shapes = {f"blk.{at}.{name}": shape for at in range(LAYERS) for name, shape in shapes.items()}
    shapes |= dict.fromkeys(("token_embd", "output"), (VOCABULARY, FEATURES))
    for name, shape in (shapes | {"output_norm": (FEATURES,)}).items():
        if len(shape) == 1:
            writer.add_tensor(f"{name}.weight", np.ones(shape, np.float32))
        else:
            writer.add_tensor(f"{name}.weight", gguf.quantize(_noise(*shape), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
