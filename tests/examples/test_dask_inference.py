"""The Dask example, on a cluster of two workers that listens on the loopback alone."""

import importlib

import dask.array as da
import numpy as np
import psutil
from distributed import Client

from tests.support.models import assert_same, model, node, random
from tests.support.needs import ROOT


def listening_hosts():
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    sockets = [socket for process in processes for socket in process.net_connections()]
    return {socket.laddr.ip for socket in sockets if socket.status == psutil.CONN_LISTEN}


def test_each_worker_maps_its_partitions_with_a_session_of_its_own(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    example = importlib.import_module("dask_inference")
    rows, weight, path = random(1000, 2, 8), random(16, 3), tmp_path / "net.onnx"
    nodes = [node("Flatten", "x", "f"), node("MatMul", "f w", "m"), node("Tanh", "m", "y")]
    path.write_bytes(model(nodes, {"x": (np.float32, ["rows", 2, 8])}, {"w": weight}))

    with example.local_cluster() as cluster, Client(cluster) as client:
        results = example.predict(client, str(path), da.from_array(rows, chunks={0: 64}))
        path.unlink()
        assert results.shape == (1000, 3)
        assert_same(results.compute(), np.tanh(rows.reshape(-1, 16) @ weight))
        kinds = client.run(lambda dask_worker: type(dask_worker.plugins["model"].session).__name__)
        assert list(kinds.values()) == ["InferenceSession"] * 2
        assert listening_hosts() == {"127.0.0.1"}
