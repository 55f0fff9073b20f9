"""Does what `rsrdma exec` would, for a program that has not started MPI yet."""

from __future__ import annotations

import ctypes
import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

_PRELOADED = "librsrdma.so"

why_absent = "import it before mpi4py.MPI, or start the program by `rsrdma exec`"
"""What to say of a window that rsrdma does not serve."""


def _command() -> Path:
    schemes = (sysconfig.get_path("scripts"), sysconfig.get_path("scripts", "posix_user"))
    found = shutil.which("rsrdma", path=os.pathsep.join((*schemes, os.environ.get("PATH", ""))))
    if found is None:
        raise FileNotFoundError("the command `rsrdma` is neither beside this interpreter nor on PATH")
    return Path(found)


def get_include() -> str:
    """The folder of rsrdma.h and rsrdma_device.cuh, for a compiler's `-I`."""
    return str(_command().resolve().parent.parent / "include")


def load_engine() -> None:
    """A failure shows only at the first window, which an installed component may serve all the same."""
    global why_absent
    mpi = sys.modules.get("mpi4py.MPI")
    is_under_exec = _PRELOADED in os.environ.get("LD_PRELOAD", "") or os.environ.get("OMPI_MCA_osc") == "rsrdma"
    if is_under_exec or (mpi is not None and mpi.Is_initialized()):
        return
    # The command knows which MPI this interpreter will load, and what that needs.
    show = [sys.executable, "-I", "-S", "-c", "import json, os; print(json.dumps(dict(os.environ)))"]
    try:
        answer = subprocess.run([_command(), "exec", *show], stdin=subprocess.DEVNULL, capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        why_absent = getattr(error, "stderr", "").strip() or str(error)
        return
    variables: dict[str, str] = json.loads(answer.stdout)
    os.environ.update({name: value for name, value in variables.items() if name.startswith(("OMPI_MCA_", "FI_"))})
    for file in variables.get("LD_PRELOAD", "").split(":"):
        if file.endswith(_PRELOADED) and ctypes.CDLL(file, os.RTLD_GLOBAL).rsrdma_interpose():
            why_absent = "it could not take over MPI's calls, for the reason on stderr"
