"""Counting the work that steps do, from the integers that describe them."""

from collections import Counter

from sgl_engram.batch.schedule_batch import ScheduleBatch, Span
from sgl_engram.configs.state import Cone


def count_step(totals: Counter[str], batch: ScheduleBatch, cone: Cone) -> None:
    """Adds to `totals`, whose keys are fields of `Load`. The rows that only pad a graph are left out."""
    totals["num_steps"] += 1
    totals["num_table_lookups"] += batch.decode_rows * cone.lookups
    for span in batch.prefills:
        floors, fresh = span.run.plan.floors, _rows_from(span, span.run.plan.cached)
        layer_rows = [_rows_from(span, floor) for floor in floors[1:]]
        totals["num_prefilled_tokens"] += fresh
        totals["num_replayed_tokens"] += span.end - span.start - fresh
        totals["num_layer_rows"] += sum(layer_rows)
        totals["num_skipped_layer_rows"] += sum(max(fresh - rows, 0) for rows in layer_rows)
        totals["num_table_lookups"] += _rows_from(span, floors[0]) * cone.lookups


def _rows_from(span: Span, position: int) -> int:
    return max(span.end - max(span.start, position), 0)
