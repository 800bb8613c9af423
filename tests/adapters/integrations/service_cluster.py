"""A real dispatcher and two workers, each in a process of its own, which talk on loopback."""

import contextlib
import subprocess
import sys
from dataclasses import dataclass

import psutil
import tensorflow as tf

# The workers are forked before TensorFlow's runtime starts, which spares them its import.
# Each process ends when the input is closed, and so never outlives the tests.
_CLUSTER = """
import multiprocessing, os, signal, socket, sys, tensorflow as tf
service = tf.data.experimental.service
signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # A killed worker leaves no zombie.
pipes = []
for name in "ab":
    ours, theirs = multiprocessing.Pipe()
    if os.fork() == 0:
        ours.close()
        os.chdir(name)
        dispatcher = theirs.recv()
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        server = service.WorkerServer(service.WorkerConfig(dispatcher, "127.0.0.1:%port%", port))
        theirs.send(os.getpid())
        sys.stdin.read()
        os._exit(0)
    theirs.close()
    pipes.append(ours)
server = service.DispatchServer()
address, pids = "127.0.0.1:" + server.target.rpartition(":")[2], []
for pipe in pipes:
    pipe.send(address)
    pids.append(pipe.recv())
print(address, *pids, flush=True)
sys.stdin.read()
"""


@dataclass
class Cluster:
    address: str
    workers: dict[bytes, psutil.Process]


def worker_name(meeting, stuck=""):
    """In a map: the name of the worker that runs it, from a file in that worker's own folder.

    It waits until both have come to the folder `meeting`, since one could otherwise do all the
    work while the other starts. The `stuck` one waits for ever.
    """
    name = tf.io.read_file("name")
    wanted = tf.where(name == stuck, 3, 2)
    with tf.control_dependencies([tf.io.write_file(f"{meeting}/" + name, "")]):
        (present,) = tf.while_loop(
            lambda present: present < wanted,
            # With a constant pattern, the optimizer would look only once.
            lambda last: [tf.size(tf.io.matching_files(tf.where(last >= 0, f"{meeting}/*", name)))],
            [tf.constant(0)],
        )
    return tf.where(present > 0, name, "")


@contextlib.contextmanager
def running_cluster(folder):
    for name in "ab":
        (folder / name).mkdir()
        (folder / name / "name").write_text(name)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", _CLUSTER], cwd=folder, **pipes) as dispatcher:
        try:
            address, a, b = dispatcher.stdout.readline().split()
            workers = {b"a": psutil.Process(int(a)), b"b": psutil.Process(int(b))}
            yield Cluster(f"grpc://{address}", workers)
        finally:
            dispatcher.kill()
