"""When the package is the process's own command, Ctrl-C or a closed pipe ends it at once, in silence.

Python's handlers print a traceback, and only once XLA has finished compiling. The package imports this
first, since importing JAX takes long enough to be interrupted.
"""

import itertools
import signal
import sys
from pathlib import Path

_is_module = sys.argv[:1] == ["-m"] and ("-m", "tpu_moe") in itertools.pairwise(sys.orig_argv)
if _is_module or Path(*sys.argv[:1]).stem == "tpu-moe":
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if sys.platform != "win32":
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
