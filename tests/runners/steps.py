"""Steps for a worker process, in a module that imports nothing heavy."""

import sys
import time


def loaded_modules(task, advance):
    return list(sys.modules)


def sleep(seconds, advance):
    time.sleep(seconds)
    return []
