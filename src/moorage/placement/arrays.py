"""Names for the arrays that the engine passes around. Each has one entry for each row."""

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]
Rows = Ints | slice

ALL = slice(None)
