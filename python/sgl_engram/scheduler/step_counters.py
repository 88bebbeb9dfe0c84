"""Counting the work that steps do, from the integers that describe them."""

from collections import Counter

from sgl_engram.batch.schedule_batch import ScheduleBatch
from sgl_engram.configs.state import Cone


def count_step(totals: Counter[str], batch: ScheduleBatch, cone: Cone) -> None:
    """Adds to `totals`, whose keys are fields of `Load`. The rows that only pad a graph are left out."""
    totals["num_steps"] += 1
    totals["num_table_lookups"] += batch.decode_rows * cone.lookups
    for span in batch.prefills:
        entry_rows, *layer_rows = span.run.plan.rows(span.start, span.end)
        fresh = max(span.end - max(span.start, span.run.plan.cached), 0)
        totals["num_prefilled_tokens"] += fresh
        totals["num_replayed_tokens"] += span.end - span.start - fresh
        totals["num_layer_rows"] += sum(layer_rows)
        totals["num_skipped_layer_rows"] += sum(max(fresh - rows, 0) for rows in layer_rows)
        totals["num_table_lookups"] += entry_rows * cone.lookups
