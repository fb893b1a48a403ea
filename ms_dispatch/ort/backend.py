"""ms_dispatch as an `onnx.backend` Backend, for ONNX's own test runner among others."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from ms_dispatch.graph.dtypes import number_of
from ms_dispatch.importer.limits import NEWEST_OPSETS
from ms_dispatch.ort.errors import InvalidArgument, WrongValue
from ms_dispatch.ort.options import SessionOptions
from ms_dispatch.ort.session import InferenceSession


class BackendRep(base.BackendRep):
    """A prepared model."""

    def __init__(self, session: InferenceSession) -> None:
        self.session = session

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` is a dict, a list in the model's order, or the only input."""
        if not isinstance(inputs, Mapping):
            names = [argument.name for argument in self.session.get_inputs()]
            values = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(values) != len(names):
                raise InvalidArgument(f"got {len(values)} inputs for {names}")
            inputs = dict(zip(names, values, strict=True))
        names = list(self.session._sess.source.names("outputs"))
        return base.namedtupledict("Outputs", names)(*self.session.run(None, inputs))


class Backend(base.Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def prepare(cls, model: Any, device: str | None = None, **kwargs: Any) -> BackendRep:
        """`model` is a ModelProto, its bytes, a path, a session or a prepared model.

        Keywords that are attributes of SessionOptions are set there.
        """
        if device is not None and not cls.supports_device(device):
            raise WrongValue(f"the only device is 'CPU', not {device!r}")
        if isinstance(model, BackendRep):
            return model
        if isinstance(model, InferenceSession):
            return BackendRep(model)
        if isinstance(model, onnx.ModelProto):
            model = model.SerializeToString()
        options = SessionOptions()
        for name, value in kwargs.items():
            if hasattr(options, name):
                setattr(options, name, value)
        return BackendRep(InferenceSession(model, options))

    @classmethod
    def run_model(
        cls, model: Any, inputs: Any, device: str | None = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        return cls.prepare(model, device, **kwargs).run(inputs)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str | None = None,
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Runs one node on arrays, at `opset_version` or else the newest opset."""
        feeds = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
        declare = onnx.helper.make_tensor_value_info
        graph = onnx.helper.make_graph(
            [node],
            "node",
            [declare(name, number_of(x.dtype), x.shape) for name, x in feeds.items()],
            [onnx.ValueInfoProto(name=name) for name in node.output if name],
        )
        version = kwargs.get("opset_version", NEWEST_OPSETS.get(node.domain, 1))
        opset = onnx.helper.make_opsetid(node.domain, version)
        return cls.run_model(onnx.helper.make_model(graph, opset_imports=[opset]), feeds, device)


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run = run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
