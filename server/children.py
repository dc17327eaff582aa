"""Entry points of child processes. They import torch as they run, so the front never does."""

import multiprocessing
import os
import signal
import threading
from multiprocessing.connection import Connection

from tqdm import tqdm

from devices import host
from server.logs import configure_logging
from server.pool.messages import Assignment

SPAWN = multiprocessing.get_context("spawn")


def _follow_parent() -> None:
    """Ctrl-C reaches the whole process group, but ending a child is the front's job."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def report_devices(pipe: Connection) -> None:
    _follow_parent()
    from devices.discovery import discover

    pipe.send(discover())


def work(pipe: Connection, assignment: Assignment) -> None:
    _follow_parent()
    configure_logging(assignment.log_level, f"worker {assignment.plan.index}: ")
    os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(assignment.plan.threads)
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which a killed worker would leak
    if assignment.plan.uses_cpu:
        host.keep_freed_memory()
    from server.worker import serve

    serve(pipe, assignment)
