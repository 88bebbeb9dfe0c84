"""The real scheduler on the CPU, dividing stages of a few dozen rows, and running those of up to 160 as graphs do."""

import logging

from sgl_engram.distributed import row_division
from sgl_engram.model_executor.model_runner import ModelRunner
from sgl_engram.scheduler import process
from testkit.rerun_graphs import use_rerun_graphs

MOVED = "Divided rows have moved between ranks."


def serve(args, channel, rendezvous):
    row_division.MIN_DIVIDED_ROWS = 24
    build, move = ModelRunner.__init__, row_division.RowDivision.move

    def with_graphs(runner, *args, **kwargs):
        build(runner, *args, **kwargs)
        use_rerun_graphs(runner, [16, 64, 160])

    def reported(*args):
        logging.getLogger("sgl_engram").warning(MOVED)
        return move(*args)

    ModelRunner.__init__, row_division.RowDivision.move = with_graphs, reported
    process.serve(args, channel, rendezvous)
