"""PyTorch's own module of chunk specifications, which the schedules here take as they are."""

import sys

from torch.distributed.pipelining import microbatch

# For type checkers, which do not follow the last line.
from torch.distributed.pipelining.microbatch import TensorChunkSpec as TensorChunkSpec
from torch.distributed.pipelining.microbatch import _Replicate as _Replicate
from torch.distributed.pipelining.microbatch import merge_chunks as merge_chunks
from torch.distributed.pipelining.microbatch import (
    split_args_kwargs_into_chunks as split_args_kwargs_into_chunks,
)
from torch.distributed.pipelining.microbatch import sum_reducer as sum_reducer

sys.modules[__name__] = microbatch
