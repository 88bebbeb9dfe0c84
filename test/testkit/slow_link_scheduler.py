"""The real scheduler, whose few small experts are enough for it to run long prompts layer by layer. It logs those."""

import logging

from sgl_engram.model_executor import layer_by_layer
from sgl_engram.scheduler import process
from testkit.in_process import with_slow_link

LONG_STEP = "A step runs layer by layer."


def serve(args, channel, rendezvous):
    run = layer_by_layer.LayerByLayer.run

    def reported(*args):
        logging.getLogger("sgl_engram").warning(LONG_STEP)
        return run(*args)

    layer_by_layer.LayerByLayer.run = reported
    layer_by_layer._BUFFER_ALIGNMENT = 16  # a rank's share of the tiny model cannot lend 256 rows
    with with_slow_link():
        process.serve(args, channel, rendezvous)
