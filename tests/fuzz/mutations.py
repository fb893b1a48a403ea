"""Ways to spoil a model or its feeds. Each takes a `random.Random`, and works in place."""

import numpy as np
from onnx import AttributeProto, TensorProto, numpy_helper

from ms_dispatch import operators

_INTEGERS = (0, 1, -1, 2, 3, -2, 5, 7, 33, 2**31 - 1, 2**31, -(2**31), 2**62, 2**63 - 1, -(2**63))
_REALS = (0.0, -1.0, 0.5, 3.0, 1e-30, 1e30, float("inf"), float("nan"))
_DTYPES = (np.float32, np.float64, np.float16, np.int64, np.int32, np.int8, np.uint8, np.bool_)


def _graphs(graph):
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _graphs(attribute.g)


def _nodes(model):
    holders = (*_graphs(model.graph), *model.functions)
    return [node for holder in holders for node in holder.node]


def _spoil_list(values, choices, rng):
    action = rng.random()
    if action < 0.15 or not values:
        values.append(rng.choice(choices))
    elif action < 0.3:
        del values[rng.randrange(len(values))]
    else:
        values[rng.randrange(len(values))] = rng.choice(choices)


def _spoiled_array(array, rng):
    action, shape = rng.random(), list(array.shape)
    if array.dtype.kind in "biuf" and action < 0.15:
        return array.astype(rng.choice(_DTYPES))
    if array.dtype.kind in "iuf" and array.size and action < 0.55:
        array, choices = array.copy(), _REALS if array.dtype.kind == "f" else _INTEGERS
        array.flat[rng.randrange(array.size)] = np.array(rng.choice(choices)).astype(array.dtype)
        return array
    _spoil_list(shape, (0, 1, 2, 3, 17), rng)
    return np.resize(array, shape) if array.size else np.zeros(shape, np.float32)


def change_attribute(model, feeds, rng):
    node = rng.choice([node for node in _nodes(model) if node.attribute])
    attribute, action = rng.choice(node.attribute), rng.random()
    if action < 0.1:
        node.attribute.remove(attribute)
    elif action < 0.15:
        attribute.type = rng.choice(AttributeProto.AttributeType.values())
    elif attribute.type == AttributeProto.INTS:
        _spoil_list(attribute.ints, _INTEGERS, rng)
    elif attribute.type == AttributeProto.FLOATS:
        _spoil_list(attribute.floats, _REALS, rng)
    else:
        attribute.i, attribute.f, attribute.s = rng.choice(_INTEGERS), rng.choice(_REALS), b"odd"


def add_attribute(model, feeds, rng):
    node = rng.choice(_nodes(model))
    definition = operators.load(node.op_type)
    name = rng.choice((*(definition.signature.attributes if definition else ()), "odd"))
    if rng.random() < 0.6:
        node.attribute.add(name=name, type=AttributeProto.INT, i=rng.choice(_INTEGERS))
    else:
        values = [rng.choice(_INTEGERS[:9]) for _ in range(rng.choice((1, 2, 4)))]
        node.attribute.add(name=name, type=AttributeProto.INTS, ints=values)


def change_weight(model, feeds, rng):
    tensor = rng.choice([t for graph in _graphs(model.graph) for t in graph.initializer])
    array = _spoiled_array(numpy_helper.to_array(tensor), rng)
    tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))


def change_feed(model, feeds, rng):
    """The declaration follows, so that the feed gets past the session's checks."""
    info = rng.choice(model.graph.input)
    feeds[info.name] = array = _spoiled_array(feeds[info.name], rng)
    info.type.tensor_type.elem_type = numpy_helper.from_array(array).data_type
    info.type.tensor_type.ClearField("shape")


def change_declaration(model, feeds, rng):
    tensor = rng.choice(rng.choice(list(_graphs(model.graph))).input).type.tensor_type
    if rng.random() < 0.3:
        tensor.elem_type = rng.choice(TensorProto.DataType.values())
    else:
        rng.choice(tensor.shape.dim).dim_value = rng.choice(_INTEGERS)


def rewire(model, feeds, rng):
    nodes = _nodes(model)
    names = ["", *(name for node in nodes for name in (*node.input, *node.output))]
    node = rng.choice(nodes)
    if rng.random() < 0.8:
        _spoil_list(node.input, names, rng)
    else:
        _spoil_list(node.output, ["", "extra"], rng)


def change_op(model, feeds, rng):
    node = rng.choice(_nodes(model))
    node.domain, _, node.op_type = rng.choice(operators.load_all()).key.rpartition("::")
    if rng.random() < 0.7:
        del node.attribute[:]


def change_opset(model, feeds, rng):
    rng.choice(model.opset_import).version = rng.randrange(30)


_MUTATIONS = {
    change_attribute: 5,
    add_attribute: 3,
    change_weight: 5,
    change_feed: 5,
    change_declaration: 1,
    rewire: 3,
    change_op: 2,
    change_opset: 1,
}


def mutated(seed, rng):
    """The bytes and the feeds of a spoiled copy of a (model, feeds) pair."""
    model, feeds = type(seed[0]).FromString(seed[0].SerializeToString()), dict(seed[1])
    if rng.random() < 0.1:
        content = bytearray(model.SerializeToString())
        for _ in range(rng.randint(1, 3)):
            content[rng.randrange(len(content))] = rng.randrange(256)
        return bytes(content), feeds
    wanted = rng.choice((1, 1, 1, 2, 3))
    while wanted:
        (mutation,) = rng.choices(list(_MUTATIONS), list(_MUTATIONS.values()))
        try:
            with np.errstate(all="ignore"):
                mutation(model, feeds, rng)
        except IndexError:  # The model has nothing of that kind to choose from.
            continue
        wanted -= 1
    return model.SerializeToString(), feeds
