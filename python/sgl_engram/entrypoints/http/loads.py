"""What routers and dashboards poll."""

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from sgl_engram.entrypoints.http.exchange import Exchange
from sgl_engram.frontend.errors import RequestError
from sgl_engram.frontend.tokenizer_manager import TokenizerManager


async def loads(manager: TokenizerManager, exchange: Exchange) -> None:
    capacity = manager.ready.max_total_tokens
    groups = [
        {
            "dp_rank": rank,
            "num_running_reqs": load.num_running_reqs,
            "num_waiting_reqs": load.num_waiting_reqs,
            "num_used_tokens": load.num_used_tokens,
            "token_usage": load.num_used_tokens / capacity,
            "max_total_num_tokens": capacity,
            "max_running_requests": manager.ready.max_running_requests,
        }
        for rank, load in enumerate(await manager.group_loads())
    ]
    await exchange.reply({"dp_rank_count": len(groups), "loads": groups})


async def get_load(manager: TokenizerManager, exchange: Exchange) -> None:
    """The older form of `loads`."""
    groups = [
        {
            "dp_rank": rank,
            "num_reqs": load.num_running_reqs + load.num_waiting_reqs,
            "num_waiting_reqs": load.num_waiting_reqs,
            "num_tokens": load.num_used_tokens,
        }
        for rank, load in enumerate(await manager.group_loads())
    ]
    await exchange.reply(groups)


async def metrics(manager: TokenizerManager, exchange: Exchange) -> None:
    if manager.metrics is None:
        raise RequestError("/metrics needs a server started with --enable-metrics.", 404)
    await exchange.reply_bytes(manager.metrics.render(await manager.load()), CONTENT_TYPE_PLAIN_0_0_4.encode())
