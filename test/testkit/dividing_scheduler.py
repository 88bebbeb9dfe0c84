"""The scheduler with a slow link, dividing stages of a few dozen rows, and running those of up to 160 as graphs do."""

from sgl_engram.distributed import row_division
from sgl_engram.model_executor.model_runner import ModelRunner
from testkit import slow_link_scheduler
from testkit.rerun_graphs import use_rerun_graphs
from testkit.slow_link_scheduler import reported

MOVED = "Divided rows have moved between ranks."
SUMMED = "A sum has been divided among ranks."


def serve(args, channel, rendezvous):
    row_division.MIN_DIVIDED_ROWS = 24
    build, division = ModelRunner.__init__, row_division.RowDivision

    def with_graphs(runner, *args, **kwargs):
        build(runner, *args, **kwargs)
        use_rerun_graphs(runner, [16, 64, 160])

    ModelRunner.__init__ = with_graphs
    division.move, division.reduce_scatter = reported(division.move, MOVED), reported(division.reduce_scatter, SUMMED)
    slow_link_scheduler.serve(args, channel, rendezvous)
