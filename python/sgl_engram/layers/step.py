"""What a stage of a model is told besides its activations."""

from collections.abc import Callable
from dataclasses import dataclass

from sgl_engram.batch.schedule_batch import ForwardMode
from sgl_engram.mem_cache.state_pools import StatePools
from sgl_kernel_ext.graphs import Results
from sgl_kernel_ext.rows import Rows
from sgl_kernel_ext.streams import Streams

WithLongest = Callable[[Callable[[int], Results]], Results]


@dataclass(frozen=True)
class Step:
    """A stage may be captured in a graph, so it must not branch on anything but shapes, except in `with_longest`."""

    mode: ForwardMode
    rows: Rows
    common_rows: int  # the most rows that any data-parallel group has in this stage
    pools: StatePools
    streams: Streams
    # Calls its argument with a bound on the rows' contexts that holds whenever the work runs. It may do so again on
    # each replay of a graph, so the results' shapes must not depend on the bound.
    with_longest: WithLongest
    # How many later stages run in one piece with this one: eagerly, or in its graph. Work that is started here may be
    # joined in them. All data-parallel groups have the same number.
    unbroken: int = 0
