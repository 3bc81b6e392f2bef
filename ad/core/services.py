"""What a lower layer needs from a higher one, which fills it in when it is imported. Imports then run downwards."""

from collections.abc import Callable
from typing import Any

accumulate: Callable[..., Any]  # the primitive that adds two derivatives; primitives/elementwise.py
add_sequences: Callable[..., Any]  # primitives/control/sums.py
sum_sequences: Callable[..., Any]  # the same
map_primitive: Callable[..., Any]  # batching for a primitive without a rule; primitives/control/mapping.py
run_on_gpu: Callable[..., Any]  # one primitive outside jit; compiler/pipeline.py
