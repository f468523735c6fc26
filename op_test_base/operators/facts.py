"""What the checks have to know about single operators."""

from __future__ import annotations

import re

# The outputs that each back end fills in its own way, for its own gradient kernel.
PRIVATE_OUTPUTS = {"batch_norm": (3, 4, 5), "sync_batch_norm": (3, 4, 5), "rnn": (1,), "dropout": (1,)}
# And the vectors of a decomposition, whose signs are free.
PRIVATE_OUTPUTS |= {"svd": (0, 2), "eigh": (1,), "eigvalsh": (1,)}
# The axes that their result lacks are those that they sum over.
SUMS_OVER_AXES = re.compile(r"(nan)?sum|mean|logsumexp|\w+_norm|dot|mv|bmm|addmm|matmul|einsum")
