"""What a lower layer needs from a higher one, which fills it in when it is imported. Imports then run downwards."""

from collections.abc import Callable
from typing import Any

from flatgrad.ad.core.tracing import Primitive
from flatgrad.ad.core.types import Flags, Params, Value, Values

accumulate: Primitive  # adds two derivatives; primitives/elementwise.py
mend_kinks: Callable[..., Value]  # primitives/kinks.py
add_tapes: Callable[[Value, Value], Value]  # primitives/control/sums.py
sum_tapes: Callable[[Value], Value]  # the same
# Batching for a primitive without a rule; primitives/control/mapping.py
map_primitive: Callable[[Primitive, Values, Flags, Params], Any]
checkpointing: Callable[..., Any]  # for a loop that would save too much; compiler/graph/checkpoints.py
scipy_override: Callable[[object], Any]  # what runs in place of SciPy's; framework/scipy/dispatch.py
run_on_gpu: Callable[[Primitive, Values, Params], Any]  # one primitive outside jit; compiler/pipeline.py
