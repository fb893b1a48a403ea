import asyncio
import random
import sys
import threading

import numpy as np
import pytest

import ms_dispatch as msd
from ms_dispatch.errors import RegistrationError

F32, F64 = np.ones(4, np.float32), np.ones(4)


def tagging(op, tag, *place, **declared):
    return op.register(*place, name=str(tag), **declared)(lambda *arrays, **attributes: tag)


@pytest.fixture
def op():
    @msd.op
    def pair(x, y=None, *, flag=False):
        return "reference"

    return pair


def channels_last(*shape, dtype="float32"):
    n, c, h, w = shape
    return np.zeros((n, h, w, c), dtype).transpose(0, 3, 1, 2)


def random_array(rng):
    dtype = rng.choice(["float32", "float32", "float32", "float64", "q", "l", ">f4", "M8[s]"])
    return rng.choice(
        [
            np.zeros(3, dtype),
            np.zeros(6, dtype)[::2],
            np.zeros((2, 3), dtype, order="F"),
            np.zeros((2, 3, 2, 2), dtype),
            np.zeros((2, 1, 2, 2), dtype),
            channels_last(2, 3, 2, 2, dtype=dtype),
            channels_last(2, 4, 2, 2, dtype=dtype)[:, ::2],
            np.zeros((), dtype),
            None,
            2.5,
        ]
    )


def holds(precision, layout, array):
    is_contiguous = array.flags.c_contiguous
    is_nhwc = array.ndim == 4 and array.transpose(0, 2, 3, 1).flags.c_contiguous
    layouts = {
        "any": True,
        "contiguous": is_contiguous,
        "nhwc": is_nhwc if array.ndim == 4 else is_contiguous,
        "strided": not is_contiguous and not is_nhwc,
    }
    return layouts[layout] and (precision == "any" or array.dtype == np.dtype(precision))


def model_order(entries, scope, arguments):
    """The tags of the kernels that fit, best first, by the rules as the manual states them."""
    fitting = []
    for age, entry in enumerate(entries):
        places = [entry["inputs"].get(at, entry["place"]) for at in range(len(arguments))]
        fits = all(
            holds(*place[1:], argument)
            for place, argument in zip(places, arguments, strict=True)
            if isinstance(argument, np.ndarray)
        )
        target = entry["place"][0]
        if fits and target in scope and (not entry["when"] or entry["when"](*arguments)):
            order = scope.index(target), -entry["priority"], entry["place"].count("any"), -age
            fitting.append((order, entry["tag"]))
    return [tag for _, tag in sorted(fitting)]


def random_entry(rng, tag):
    def place():
        precision = rng.choice(["any", "any", "float32", "float32", "float64", "int64"])
        layout = rng.choice(["any", "any", "contiguous", "nhwc", "strided"])
        return rng.choice(["cpu", "cpu", "npu", "reference"]), precision, layout

    return {
        "tag": tag,
        "place": place(),
        "priority": rng.choice([-1, 0, 0, 0, 2]),
        "inputs": {1: place()} if rng.random() < 0.2 else {},
        "when": (lambda x, y: getattr(x, "ndim", 0) > 1) if rng.random() < 0.2 else None,
    }


@pytest.mark.parametrize("seed", range(12))
def test_dispatch_agrees_with_a_plain_model(op, seed):
    rng = random.Random(seed)
    reference = {"place": ("reference", "any", "any"), "priority": -99, "inputs": {}, "when": None}
    entries, kernels = [{**reference, "tag": "reference"}], {"reference": op.reference}
    calls = [(random_array(rng), random_array(rng)) for _ in range(12)]
    for tag in range(30):
        if len(entries) > 1 and rng.random() < 0.25:
            kernels[entries.pop(rng.randrange(1, len(entries)))["tag"]].remove()
        else:
            entries.append(entry := random_entry(rng, tag))
            inputs = {at: msd.Place(*place) for at, place in entry["inputs"].items()}
            declared = {"priority": entry["priority"], "when": entry["when"], "inputs": inputs}
            kernels[tag] = tagging(op, tag, *entry["place"], **declared)
        scope = rng.sample(["cpu", "npu", "reference"], rng.randint(1, 3))
        with msd.use(*scope):
            for arguments in rng.choices(calls, k=8):
                expected = model_order(entries, scope, arguments)
                if not expected:
                    with pytest.raises(msd.DispatchError):
                        op(*arguments)
                    continue
                assert op(*arguments) == op(*arguments) == expected[0]
                assert op.resolve(*arguments) is kernels[expected[0]]
                if len(expected) > 1:
                    assert kernels[expected[0]].next(*arguments) == expected[1]


def test_precisions_are_told_apart_by_dtype_not_by_type_number(op):
    import ml_dtypes

    dtypes = ["M8[s]", "M8[ns]", "U2", "U3", ">f4", "float32", "int64", "O", [("a", "f4")]]
    dtypes += [np.dtypes.StringDType(), ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn]
    for index, dtype in enumerate(dtypes):
        tagging(op, index, "cpu", dtype)
    for _ in range(2):
        assert [op(np.zeros(2, dtype)) for dtype in dtypes] == list(range(len(dtypes)))
    for code in "ql":  # C's long has 32 bits on Windows
        assert (op(np.zeros(2, code)) == dtypes.index("int64")) == (np.dtype(code).itemsize == 8)


def test_numpy_scalars_count_as_arrays_by_position_only(op):
    tagging(op, "float32", "cpu", "float32")
    assert op(F32, np.float64(1)) == "reference"
    assert op(F32, 1.0) == op(F32, flag=np.float64(1)) == op(F32, np.float32(1)) == "float32"


def test_inputs_are_declared_by_name_or_position(op):
    tagging(op, "mixed", "cpu", "float32", inputs={"y": msd.Place("cpu", "int64")})
    assert (op(F32, np.arange(2)), op(F32, F32)) == ("mixed", "reference")


def test_a_packed_argument_reaches_its_kernel_and_is_unpacked_for_others():
    op = msd.op(lambda x, bias: type(x))
    packed = msd.pack(np.ones((1, 3, 2, 2), np.float32), "nc1hwc0")
    assert op(packed, F32) is np.ndarray
    op.register(layout="nc1hwc0")(lambda x, bias: x)
    assert op(packed, F32) is packed
    assert op(np.asarray(packed), F32) is op(F32, F32) is np.ndarray


def test_lookup_is_exact_and_takes_any_spelling(op):
    older, newer = (tagging(op, tag, "cpu", np.float32, "nchw") for tag in "ab")
    assert msd.lookup(op, "cpu", "float32", "contiguous") == (newer, older)
    assert msd.lookup(str(op), "cpu", np.dtype("f4"), layout="nchw") == (newer, older)
    assert msd.lookup(op, "cpu", "float32", "any") == msd.lookup(op, "cpu", "x", "y") == ()
    assert msd.lookup("NoSuchOp", "cpu", "any", "any") == ()
    builtin = msd.lookup("Relu", "cpu", "float32", "contiguous")
    assert builtin and all(kernel.native and kernel.priority < 0 for kernel in builtin)


def test_a_place_in_the_scope_narrows_what_runs(op):
    tagging(op, "general", priority=1)
    tagging(op, "double", "cpu", "float64")
    with msd.use(msd.Place("cpu", "float32"), "reference"):
        assert (op(F32), op(F64)) == ("general", "reference")


def test_scopes_nest_and_are_local_to_threads_and_tasks(op):
    tagging(op, "cpu")
    results = []
    with msd.use("reference"):
        with msd.use("cpu"):
            results.append(op(F32))
        thread = threading.Thread(target=lambda: results.append(op(F32)))
        thread.start()
        thread.join()
        results.append(op(F32))

    async def within(target):
        with msd.use(target):
            await asyncio.sleep(0)
            return op(F32)

    async def both():
        return await asyncio.gather(within("reference"), within("cpu"))

    in_thread = "reference" if getattr(sys.flags, "thread_inherit_context", False) else "cpu"
    assert results + asyncio.run(both()) == ["cpu", in_thread, "reference", "reference", "cpu"]


def test_the_default_places_can_be_changed_and_reset(op):
    tagging(op, "cpu")
    assert op(F32) == "cpu"
    try:
        msd.set_default_places("reference", "cpu")
        assert op(F32) == "reference"
    finally:
        msd.set_default_places()
    assert op(F32) == "cpu"


def test_a_miss_names_the_call_the_scope_and_why_each_kernel_lost(op):
    tagging(op, "narrow", "cpu", "float32", "contiguous")
    with msd.use("cpu"), pytest.raises(msd.DispatchError) as raised:
        op(F64, F32[::2])
    for part in (
        "pair(float64 contiguous (4,), float32 strided (2,)) in the scope cpu",
        "argument x is float64, not float32; argument y is strided, not contiguous",
        "reference/any/any is not in the scope",
    ):
        assert part in str(raised.value)


def test_explain_gives_each_kernel_its_reason_version_and_source(op):
    tagging(op, "old")
    tagging(op, "new", version="2.1")
    tagging(op, "picky", when=lambda x: False)
    lines = op.explain(F32).splitlines()[1:]
    outcomes = [["chosen", "new"], ["shadowed", "old"], ["shadowed", "reference"]]
    assert [line.split()[:2] for line in lines] == [*outcomes, ["rejected", "picky"]]
    assert "version 2.1" in lines[0] and "newer than old" in lines[0] and __file__ in lines[0]
    assert "when=" in lines[3]


@pytest.mark.parametrize(
    "declared",
    [
        {"target": ""},
        {"target": "float32"},
        {"target": np.float32},
        {"precision": str},
        {"precision": "float33"},
        {"precision": None},
        {"layout": "contigous"},
        {"priority": 1.5},
        {"name": 3},
        {"inputs": {"z": msd.Place("cpu")}},
        {"inputs": {2: msd.Place("cpu")}},
        {"inputs": {0: 7}},
        {"inputs": {0: msd.Place("cpu"), "x": msd.Place("cpu")}},
        {"outputs": {-1: msd.Place("cpu")}},
        {"opsets": (13, 11)},
        {"opsets": 13},
        {"version": object()},
        {"when": True},
    ],
    ids=lambda declared: next(iter(declared)),
)
def test_a_bad_declaration_is_refused(op, declared):
    with pytest.raises(RegistrationError):
        op.register(**declared)(lambda x: x)
    assert op.kernels == (op.reference,)


def test_one_scope_object_can_be_entered_again_and_within_itself(op):
    tagging(op, "cpu")
    scope = msd.use("reference")
    for _ in range(2):
        with scope:
            with scope:
                pass
            assert op(F32) == "reference"
        assert op(F32) == "cpu"
