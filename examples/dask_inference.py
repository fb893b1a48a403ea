"""Maps a model over a partitioned data set with Dask, with one session on each worker.

python examples/dask_inference.py MODEL.onnx ROWS.npy RESULTS.npy
"""

import sys

import dask.array as da
import numpy as np
from distributed import Client, LocalCluster, WorkerPlugin, get_worker

import ms_dispatch.ort as ort


class Served(WorkerPlugin):
    """Dask sends a plugin once to each worker, also to one that joins or restarts later.

    A pickled session carries its weights, so the workers need no copy of the file.
    """

    name = "model"

    def __init__(self, session: ort.InferenceSession) -> None:
        self.session = session


def first_output(session: ort.InferenceSession, rows: np.ndarray) -> np.ndarray:
    return session.run(None, {session.get_inputs()[0].name: rows})[0]


def run_partition(rows: np.ndarray) -> np.ndarray:
    """A worker's threads share its session."""
    return first_output(get_worker().plugins[Served.name].session, rows)


def predict(client: Client, model: str, rows: da.Array) -> da.Array:
    """The model's first output for each row, computed lazily, a partition at a time."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1  # Dask already keeps every core busy.
    session = ort.InferenceSession(model, options)
    client.register_plugin(Served(session))
    sample = first_output(session, np.zeros((1, *rows.shape[1:]), rows.dtype))
    return rows.map_blocks(
        run_partition,
        drop_axis=range(1, rows.ndim),
        new_axis=range(1, sample.ndim),
        chunks=(rows.chunks[0], *sample.shape[1:]),
        meta=sample[:0],
    )


def local_cluster() -> LocalCluster:
    """Two workers that listen on this machine's loopback alone, and serve no dashboard."""
    return LocalCluster(
        n_workers=2,
        threads_per_worker=2,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    )


def main(model: str, source: str, destination: str) -> None:
    rows = da.from_array(np.load(source, mmap_mode="r"), chunks={0: 256})
    with local_cluster() as cluster, Client(cluster) as client:
        np.save(destination, predict(client, model, rows).compute())


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    main(*sys.argv[1:])
