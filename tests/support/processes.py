"""Runs a script as several `jax.distributed` processes on this machine."""

import os
import socket
import subprocess
import sys

import jax_cutlass as jc

PROCESSES = 2


def run_processes(arguments_of):
    """Each process has two CPU devices, and Python's arguments are `arguments_of(address, rank)`. Returns the logs."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    # The workers import the same copy of the package as this process, and no proxy stands between them.
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    path = [os.path.dirname(os.path.dirname(jc.__file__)), *sys.path]
    environment |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2", "PYTHONPATH": os.pathsep.join(path)}
    environment["JAX_COORDINATOR_BIND_ADDRESS"] = address
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    workers = [
        subprocess.Popen([sys.executable, *arguments_of(address, rank)], env=environment, **output)
        for rank in range(PROCESSES)
    ]
    try:
        logs = [worker.communicate(timeout=300)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert [worker.returncode for worker in workers] == [0] * PROCESSES, "\n".join(logs)
    return logs
