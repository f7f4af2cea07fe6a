"""Runs jobs in processes that can be killed. They are forked from one that has run a job already.

Faults are injected through Python's audit hook, so the product has no hook for tests. A step is
any call that changes the disk.
"""

import errno
import json
import os
import resource
import signal
import sys
from contextlib import contextmanager
from pathlib import Path
from subprocess import PIPE, Popen

_CHANGES = {"os.rename", "os.remove", "os.rmdir", "os.mkdir"}


@contextmanager
def forking(scratch):
    """Gives `run(*trials)`, which runs them at once. The first that it is given is not forked."""
    command = [sys.executable, "-m", __spec__.name]
    root, env = Path(__file__).parents[2], os.environ | {"TMPDIR": str(scratch)}
    with Popen(command, cwd=root, env=env, stdin=PIPE, stdout=PIPE, text=True) as server:

        def run(*trials):
            print(json.dumps(trials, default=str), file=server.stdin, flush=True)
            return json.loads(server.stdout.readline())

        yield run


def _inject(steps, kill_at=None, full_at=None, file_limit=None):
    def watch(event, arguments):
        is_write = event == "open" and isinstance(arguments[0], str) and arguments[2] & os.O_CREAT
        if not is_write and event not in _CHANGES:
            return
        number, path = len(steps), str(arguments[event == "os.rename"])
        steps.append([event, path])
        if number == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)
        # An empty lock file, or a folder that is there, takes no space.
        needs_space = (is_write and ".lease" not in path) or event == "os.mkdir"
        if full_at is not None and number >= full_at and needs_space and not os.path.exists(path):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), path)

    sys.addaudithook(watch)
    if file_limit is not None:  # The kernel then fails a write half way, as a full disk does.
        resource.setrlimit(resource.RLIMIT_FSIZE, (file_limit, file_limit))


def _run(spec, options=(), fault=None):
    import shardmill

    steps = []
    if fault is not None:
        _inject(steps, **fault)
    try:
        shardmill.run(spec, **{"workers": 1, **dict(options)})
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}"}
    return {"error": None, "steps": steps}


def _fork(trial):
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            signal.alarm(120)
            with open(writer, "w") as stream:
                json.dump(_run(**trial), stream)
        finally:
            os._exit(0)
    os.close(writer)
    return child, reader


def _result(child, reader):
    with open(reader) as stream:
        reply = stream.read()
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return {"error": signal.Signals(-code).name} if code else json.loads(reply)


if __name__ == "__main__":
    for number, line in enumerate(sys.stdin):
        trials = json.loads(line)
        if number:
            results = [_result(*child) for child in [_fork(trial) for trial in trials]]
        else:
            results = [_run(**trial) for trial in trials]
        print(json.dumps(results), flush=True)
