"""A real dispatcher and two workers, each in a process of its own, which talk on loopback."""

import contextlib
import subprocess
import sys
from dataclasses import dataclass

import tensorflow as tf

# Each ends when its input is closed, and so never outlives the tests.
_DISPATCHER = """
import sys, tensorflow as tf
server = tf.data.experimental.service.DispatchServer()
print(server.target.rpartition(":")[2], flush=True)
sys.stdin.read()
"""
_WORKER = """
import socket, sys, tensorflow as tf
service = tf.data.experimental.service
dispatcher = "127.0.0.1:" + input()
with socket.create_server(("127.0.0.1", 0)) as free:
    port = free.getsockname()[1]
server = service.WorkerServer(service.WorkerConfig(dispatcher, "127.0.0.1:%port%", port))
print(port, flush=True)
sys.stdin.read()
"""


@dataclass
class Cluster:
    address: str
    workers: dict[bytes, subprocess.Popen]
    ports: dict[bytes, int]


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
    with contextlib.ExitStack() as stack:

        def start(code, name):
            (folder / name).mkdir()
            (folder / name / "name").write_text(name)
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            process = subprocess.Popen([sys.executable, "-c", code], cwd=folder / name, **pipes)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        dispatcher = start(_DISPATCHER, "dispatcher")
        workers = {name.encode(): start(_WORKER, name) for name in "ab"}
        port = int(dispatcher.stdout.readline())
        for worker in workers.values():
            print(port, file=worker.stdin, flush=True)
        ports = {name: int(worker.stdout.readline()) for name, worker in workers.items()}
        yield Cluster(f"grpc://127.0.0.1:{port}", workers, ports)
