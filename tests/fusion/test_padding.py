"""No work is done on padding where no output depends on it, or where the user allows zeros."""

import numpy as np
import pytest

import ms_dispatch as msd
from ms_dispatch.fusion import rewriting
from tests.support.encoders import LOWEST, VOCABULARY, Encoder, batch
from tests.support.models import assert_same, random, run_onnxruntime

PACK, RAGGED = "ms_dispatch::PackTokens", "ms_dispatch::RaggedAttention"
FEEDS = [
    batch("1111111", "1110000", "1000000"),
    batch("0011111", "0000001", "0111000"),
    batch("1101100", "0000000", "1100000"),
    batch("1111111", "1111111", "1111111"),
    batch("1", "0"),
    batch("1121000", "0101010", "1111110"),
]


def session_of(source, asked=False, threads=1, **arguments):
    options = msd.ort.SessionOptions(intra_op_num_threads=threads)
    options.add_session_config_entry("ms_dispatch.skip_padding", str(int(asked)))
    return msd.InferenceSession(source, options, **arguments)


def ops_of(session):
    return [task.op for task in session.explain().tasks]


def checked(source, feeds=FEEDS, **arguments):
    """The ops that run, once every feed has given the model's own answer from one plan."""
    session = session_of(source, **arguments)
    for feed in feeds:
        feed = {each.name: feed[each.name] for each in session.get_inputs()}
        assert_same(session.run(None, feed), run_onnxruntime(source, feed), 1e-3, 1e-4)
    assert len(session._sess.runners.main.function.programs) == 1
    return ops_of(session)


def masked_by(masked, gain=1.0):
    return lambda net: net.layers(lambda x: net.attention(x, lambda s: masked(net, s), gain))


def added(hidden, gain=1.0):
    return masked_by(lambda net, scores: net.Add(scores, net.bias(hidden)), gain)


def filled(fill):
    return masked_by(lambda net, s: net.Where(net.Cast(net.real(1, 2), to=9), s, fill))


def in_pairs(net, scores):
    return net.Where(net.Cast(net.Mul(net.real(1, 2), net.real(1, 3)), to=9), scores, LOWEST)


def distances(net):
    return net.Sub(net.Unsqueeze(net.positions(), [1]), net.positions())


def in_a_window(net, scores):
    return net.Add(scores, net.Where(net.Greater(net.Abs(distances(net)), 1), LOWEST, net.bias()))


def by_lookup(flat, shift=0):
    """`mask[rows, positions]`, as each of torch's exporters writes it."""

    def masked(net, scores):
        sizes, keep = net.Shape("mask"), net.Cast("mask", to=9)
        rows = net.Unsqueeze(net.Range(-shift, net.Sub(net.Gather(sizes, 0), shift), 1), [1])
        if flat:
            index = net.Add(net.positions(), net.Mul(rows, net.Gather(sizes, [1])))
            keep = net.Gather(net.Reshape(keep, [-1]), index)
        else:
            pair = (net.Unsqueeze(net.Expand(x, sizes), [2]) for x in (rows, net.positions()))
            keep = net.GatherND(keep, net.Concat(*pair, axis=-1))
        causal = net.And(net.Unsqueeze(keep, [1, 2]), net.GreaterOrEqual(distances(net), 0))
        return net.Where(causal, scores, LOWEST)

    return masked_by(masked)


def with_relative_positions(net, scores):
    table = net.Gather(random(15), net.Clip(distances(net), -7, 7))
    return net.Add(net.Add(scores, table), net.bias())


def standard(**attributes):
    def attend(net, x):
        q, k, v = (net.by_head(net.linear(x)) for _ in "qkv")
        square = net.Concat([1, 1], net.Shape("ids", start=1), net.Shape("ids", start=1), axis=0)
        return net.joined(net.Attention(q, k, v, net.Expand(net.bias(-1e4), square), **attributes))

    return lambda net: net.layers(lambda x: attend(net, x))


def of_onnxruntime(by_lengths):
    def attend(net, x):
        mask = net.Cast("mask", to=6)
        if by_lengths:
            mask = net.ReduceSum(net.Cast(net.Equal("mask", 1), to=6), [1], keepdims=0)
        weights = net.weights(16, 48) / 4, net.weights(48)
        y = net.add("com.microsoft::Attention", x, *weights, mask, num_heads=2)
        return net.add("com.microsoft::SkipLayerNormalization", y, x, net.weights(16))

    return lambda net: net.layers(lambda x: attend(net, x))


def time_major(net):
    def flat_linear(x):
        return net.Reshape(net.linear(net.Reshape(x, [-1, 16])), net.Shape(x))

    def attend(x):
        x = net.Transpose(x, perm=(1, 0, 2))
        q, k, v = (net.by_head(flat_linear(x), (1, 2, 0, 3)) for _ in "qkv")
        scores = net.Add(net.MatMul(q, net.Transpose(k, perm=(0, 1, 3, 2))), net.bias())
        return net.joined(net.MatMul(net.Softmax(scores), v))

    return net.layers(attend)


def rotated(net):
    angles = net.Mul(net.Cast(net.Unsqueeze(net.positions(), [1]), to=1), random(16))
    masked = lambda scores: net.Add(scores, net.bias())  # noqa: E731
    return net.layers(lambda x: net.attention(net.Mul(x, net.Cos(angles)), masked))


ENCODERS = {
    "lowest": added(LOWEST),
    "ten thousand": added(-1e4),
    "filled": filled(LOWEST),
    "filled with infinity": filled(-np.inf),
    "pairs": masked_by(in_pairs),
    "window": masked_by(in_a_window),
    "causal, by coordinates": by_lookup(flat=False),
    "causal, by a flat index": by_lookup(flat=True),
    "standard": standard(),
    "fused": of_onnxruntime(by_lengths=False),
    "fused, by lengths": of_onnxruntime(by_lengths=True),
    "time major": time_major,
    "rotated": rotated,
}


@pytest.mark.parametrize("pooling", ["first", "mean"])
@pytest.mark.parametrize("name", ENCODERS)
def test_padding_is_skipped_where_no_output_shows_it(name, pooling):
    net = Encoder()
    source = net.model(getattr(net, pooling)(ENCODERS[name](net)))
    # Attention of opset 23 plans anew for a mask that is one key wide.
    assert RAGGED in checked(source, FEEDS[:4] if name == "standard" else FEEDS)


def test_attention_of_another_form_gets_its_rows_back():
    net = Encoder()
    ops = checked(net.model(net.mean(masked_by(with_relative_positions)(net))))
    assert PACK in ops and "ms_dispatch::SoftmaxProduct" in ops


def test_other_poolings():
    net = Encoder()
    x = net.layers(count=1)
    peak = net.ReduceMax(net.Where(net.Cast(net.real(2), to=9), x, -1e9), [1])
    hidden = net.Mul(net.Sub(1.0, net.real(2)), LOWEST)
    weights = net.Softmax(net.Add(net.linear(x, columns=1), hidden), axis=1)
    attended = net.ReduceSum(net.Mul(x, weights), [1])
    outputs = peak, attended, net.MatMul(net.real(1), x), net.Mul(x, net.real(2))
    assert RAGGED in checked(net.model(*outputs))


@pytest.mark.parametrize("rows", [1, 3, 7])
def test_fixed_sizes(rows):
    net = Encoder(shape=(rows, 7))
    feeds = [{name: np.resize(x[1:], (rows, 7)) for name, x in feed.items()} for feed in FEEDS]
    assert RAGGED in checked(net.model(net.first(net.layers())), feeds)


@pytest.mark.parametrize("dtype", [np.bool_, np.int32, np.float32])
def test_a_mask_may_mark_the_padding_instead(dtype):
    net = Encoder()
    net.inputs["mask"] = dtype, ("batch", "length")
    x = masked_by(lambda net, s: net.Where(net.Cast(net.real(1, 2), to=9), LOWEST, s))
    feeds = [{**feed, "mask": (1 - feed["mask"]).astype(dtype)} for feed in FEEDS]
    assert RAGGED in checked(net.model(net.first(x(net))), feeds)


def test_the_ids_may_stand_for_the_mask():
    net = Encoder()
    del net.inputs["mask"]
    net.real = lambda *axes: net.Cast(net.Not(net.Unsqueeze(net.Equal("ids", 0), axes)), to=1)
    assert RAGGED in checked(net.model(net.mean(net.layers())))


def test_long_rows_on_several_threads():
    net = Encoder(size=64, heads=1)
    feeds = [batch("1" * n + "0" * (200 - n), "0" * n + "1" * (200 - n)) for n in (1, 31, 170)]
    assert RAGGED in checked(net.model(net.mean(net.layers(count=1))), feeds, threads=3)


def spoilt_embedding(number):
    def build(net):
        table = random(VOCABULARY, 16)
        table[0, 3] = number
        return net.mean(net.layers(x=net.embedded(table)))

    return build


def quantized(net):
    codes, scale, zero = net.DynamicQuantizeLinear(net.layers(), outputs=3)
    return net.first(net.DequantizeLinear(codes, scale, zero))


def with_blind_padding(net, scores):
    return net.Where(net.Cast(net.Mul(net.real(1, 2), net.real(1, 3)), to=9), scores, -np.inf)


def without_the_diagonal(net, scores):
    return net.Add(scores, net.Where(net.Equal(distances(net), 0), LOWEST, net.bias()))


def with_another_rows_mask(net, scores):
    return net.Add(scores, net.Slice(net.bias(), [-1], [-100], [0], [-1]))


LOOK_ALIKES = {
    "shown": lambda net: net.layers(),
    "plain mean": lambda net: net.ReduceMean(net.layers(), [1]),
    "plain maximum": lambda net: net.ReduceMax(net.layers(), [1]),
    "maximum with zeros": lambda net: net.ReduceMax(net.Add(net.layers(), net.real(2)), [1]),
    "last token": lambda net: net.Gather(net.layers(), -1, axis=1),
    "second token": lambda net: net.Gather(net.layers(), 1, axis=1),
    "running sum": lambda net: net.mean(net.CumSum(net.layers(), 1)),
    "across the batch": lambda net: net.mean(net.Softmax(net.layers(), axis=0)),
    "no mask": lambda net: net.mean(masked_by(lambda net, scores: scores)(net)),
    "weak mask": lambda net: net.mean(added(-5.0)(net)),
    "large scores": lambda net: net.mean(added(-1e4, gain=100.0)(net)),
    "masked queries": lambda net: net.mean(
        masked_by(lambda net, s: net.Where(net.Cast(net.real(1, 3), to=9), s, LOWEST))(net)
    ),
    "blind padding": lambda net: net.mean(masked_by(with_blind_padding)(net)),
    "blind token": lambda net: net.mean(masked_by(without_the_diagonal)(net)),
    "another row's mask": lambda net: net.mean(masked_by(with_another_rows_mask)(net)),
    "another row's mask, looked up": lambda net: net.mean(by_lookup(flat=True, shift=1)(net)),
    "NaN in the padding": spoilt_embedding(np.nan),
    "infinity in the padding": spoilt_embedding(np.inf),
    "dynamic range": quantized,
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alikes_are_computed_in_full(name):
    net = Encoder()
    source = net.model(LOOK_ALIKES[name](net))
    session = session_of(source)
    session.run(None, FEEDS[0])
    assert PACK not in ops_of(session)


def test_floats_that_are_fed_may_hold_anything():
    net = Encoder()
    net.inputs["x"] = np.float32, ("batch", "length", 16)
    source, x = net.model(net.mean(net.layers(x="x"))), random(3, 7, 16)
    x[1, 5] = np.nan
    feed = {**FEEDS[0], "x": x}
    assert np.isnan(session_of(source).run(None, feed)[0][1]).all()
    assert np.isfinite(session_of(source, asked=True).run(None, feed)[0]).all()


@pytest.mark.parametrize("encoder", [added(-1e4), standard(is_causal=1), time_major])
def test_on_request_padded_positions_are_zeros(encoder):
    net = Encoder()
    x = encoder(net)
    source = net.model(x, net.Transpose(x, perm=(2, 1, 0)), net.mean(x))
    session = session_of(source, asked=True)
    for feed in FEEDS[:4]:
        shown, _, pooled = run_onnxruntime(source, feed)
        shown = np.where(feed["mask"][..., None], shown, np.float32(0))
        assert_same(session.run(None, feed), [shown, shown.T, pooled], 1e-3, 1e-4)
    assert RAGGED in ops_of(session) and not session.explain().padding


def test_on_request_a_dynamic_range_is_that_of_the_real_tokens():
    net = Encoder()
    source = net.model(quantized(net))
    got = session_of(source, asked=True).run(None, batch("1111000"))
    feed = {name: x[:, :4] for name, x in batch("1111000").items()}
    assert_same(got, run_onnxruntime(source, feed), 1e-3, 1e-4)


def test_a_request_without_effect_is_told_of_by_every_session(tmp_path):
    net = Encoder()
    (tmp_path / "net.onnx").write_bytes(net.model(net.ReduceMean(net.layers(), [1])))
    for origin in ("planned here", "came from the cache"):
        with pytest.warns(UserWarning, match="skip_padding has no effect.*ReduceMean"):
            report = session_of(tmp_path / "net.onnx", asked=True).explain(FEEDS[0])
        assert origin in report.cache and "skip_padding has no effect" in str(report)


def test_a_cached_plan_serves_every_mask_under_its_own_setting(tmp_path):
    net, path = Encoder(), tmp_path / "net.onnx"
    path.write_bytes(net.model(net.layers()))
    want = [session_of(path, asked=True).run(None, feed) for feed in FEEDS]
    session = session_of(path, asked=True)
    assert_same([session.run(None, feed) for feed in FEEDS], want, 0, 0)
    assert "came from the cache" in session.explain().cache and RAGGED in ops_of(session)
    assert PACK not in checked(path.read_bytes()) and PACK not in ops_of(session_of(path))


def test_a_users_kernel_sees_the_whole_batch():
    net, shapes = Encoder(), []

    def gelu(x):
        shapes.append(x.shape)
        return x

    session_of(net.model(net.first(net.layers())), kernels={"Gelu": gelu}).run(None, FEEDS[0])
    assert shapes == [(3, 7, 64)] * 2


def remove_rewrite(name):
    rewriting.load(name.removeprefix("skip_"))
    (handle,) = (x for x in msd.fusion.rewrites.handles("rows", "graph") if x.value.name == name)
    handle.remove()


def test_without_its_entry_the_padding_is_computed(msd_registries):
    remove_rewrite("skip_padding")
    net = Encoder()
    assert PACK not in checked(net.model(net.first(net.layers())))


def products_of(source):
    """The arithmetic of a run on a full batch."""
    profile = session_of(source).profile(FEEDS[3])
    return sum(task.flops for task in profile.tasks)


@pytest.mark.parametrize("encoder", [added(LOWEST), masked_by(in_a_window), time_major, rotated])
def test_only_the_row_that_is_read_is_computed(encoder, msd_registries):
    net = Encoder()
    x = encoder(net)
    picks = [net.Gather(x, 0, axis=1), net.Gather(x, [-1], axis=1), net.Slice(x, [0], [1], [1])]
    for pick in picks:
        checked(net.model(pick))
    both = products_of(net.model(*picks[:2]))
    narrowed = [products_of(net.model(pick)) for pick in picks]
    remove_rewrite("skip_unread_rows")
    assert max(narrowed) < 0.7 * both and both == products_of(net.model(picks[1]))
