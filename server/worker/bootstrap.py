"""Sets up a child process before it imports torch."""

import gc
import multiprocessing
import os
import threading
from collections.abc import Iterable

from tqdm import tqdm


def prepare_process(backends: Iterable[str]) -> None:
    """Tie this process's life to its parent's, and prepare it to open the given back ends."""
    gc.set_threshold(20_000)  # the imports make a million objects, and no garbage
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which a killed worker would leak
    if "vulkan" in backends:
        os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"  # torch_musa would take Vulkan's slot


def set_thread_count(threads: int) -> None:
    """Set the number of threads that torch will compute with."""
    os.environ["OMP_NUM_THREADS"] = str(threads)
    os.environ["MKL_NUM_THREADS"] = str(threads)


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
