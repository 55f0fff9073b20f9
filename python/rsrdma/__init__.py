"""Arrays that are spread over MPI's ranks, and that each rank reads and updates by itself.

Import it before `mpi4py.MPI`, so that rsrdma serves the program's windows.
"""

from ._start import get_include, load_engine

load_engine()
del load_engine

from ._array import Array
from ._tensor import Tensor
from ._window import Window

__all__ = ["Array", "Tensor", "Window", "get_include"]
