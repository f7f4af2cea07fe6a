"""The inside of a worker process: it runs the launcher's tasks, and never imports Beam."""

import logging
import os
import threading
import traceback
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection
from pickle import loads
from queue import SimpleQueue

from shardmill.etl.progress import Monitor
from shardmill.runners.local import tuning as startup


class _Relay(Monitor):
    def __init__(self, connection: Connection) -> None:
        super().__init__()
        self._connection = connection

    def advance(self, done: int = 0, rows: int = 0) -> None:
        self._connection.send(("advance", (done, rows)))


def serve(descriptor: int) -> None:
    connection, tasks = Connection(descriptor), SimpleQueue[bytes]()

    def listen() -> None:
        with suppress(EOFError, OSError):
            while True:
                tasks.put(connection.recv_bytes())
        os._exit(1)  # The launcher is dead, and the next run may already be clearing its files.

    threading.Thread(target=listen, daemon=True).start()
    logging.disable(logging.WARNING)  # The launcher says that kernels are being compiled.
    with startup.own_process():
        import_module("shardmill.etl.passes")
    with suppress(BrokenPipeError):
        while True:
            try:
                run, task = loads(tasks.get())
                with _Relay(connection).watching(run):
                    connection.send(("result", task()))
            except Exception as error:
                error.add_note(f"In a worker process:\n{traceback.format_exc()}")
                connection.send(("error", error))
