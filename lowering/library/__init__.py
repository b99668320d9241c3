"""The routines behind library calls: NumPy and SciPy on the host, and CuPy on a GPU. Importing this registers them."""

from cinn.lowering.library import callback as callback
from cinn.lowering.library import factoring as factoring
from cinn.lowering.library import fourier as fourier
from cinn.lowering.library import linalg as linalg
from cinn.lowering.library import ordering as ordering
from cinn.lowering.library import special as special
from cinn.lowering.library import transfers as transfers
from cinn.lowering.library import waiting as waiting
