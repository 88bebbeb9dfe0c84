"""Making a server one half of a prefill/decode pair."""

import hashlib
import logging
import os

import msgspec
import torch

from sgl_engram.configs.allowed_hosts import AllowedHosts
from sgl_engram.configs.errors import StartupError
from sgl_engram.configs.model_config import ModelConfig
from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.disaggregation.channel import LocalServer
from sgl_engram.disaggregation.decode import KVReceiver
from sgl_engram.disaggregation.pool_copies import Exporter, Importer
from sgl_engram.disaggregation.prefill import KVSender
from sgl_engram.disaggregation.transport import TcpTransport, Transport
from sgl_engram.model_executor.model_runner import ModelRunner
from sgl_engram.protocol.channel import Channel
from sgl_engram.protocol.listening import listen

logger = logging.getLogger(__name__)


def disaggregate(
    args: ServerArgs, config: ModelConfig, runner: ModelRunner, channel: Channel
) -> tuple[Channel, Importer | None, Exporter | None]:
    """The channel that the event loop uses in place of the front's, and what it calls between steps."""
    if args.disaggregation_mode == "null":
        return channel, None, None
    decodes, spec = args.disaggregation_mode == "decode", runner.pools.spec
    if runner.parallel.layout.rank:
        return (channel, Importer(runner, None), None) if decodes else (channel, None, Exporter(runner, None))
    if not args.disaggregation_secret and not _is_local(args):
        logger.warning("Without --disaggregation-secret, anyone on the network can pose as the other server.")
    device = runner.pools.device
    own = LocalServer(
        args, _settings(args, config, device), lambda: runner.updater.identity, _transport(args, device), device
    )
    if decodes:
        receiver = KVReceiver(channel, own, spec, config)
        receiver.start()
        return receiver, Importer(runner, receiver), None
    listener = listen(args.host, args.disaggregation_bootstrap_port)
    logger.info("Decode servers are awaited on port %d.", listener.getsockname()[1])
    sender = KVSender(channel, own, spec, listener)
    sender.start()
    return sender, None, Exporter(runner, sender)


def _is_local(args: ServerArgs) -> bool:
    """Whether every peer must be on this machine."""
    return AllowedHosts("").admits(args.host.strip("[]")) and not args.disaggregation_allowed_hosts


def _transport(args: ServerArgs, device: torch.device) -> Transport:
    if args.disaggregation_transfer_backend == "tcp":
        return TcpTransport()
    if _is_local(args):
        os.environ.setdefault("UCX_NET_DEVICES", "lo")  # left to itself, UCX listens on every interface
    try:
        from sgl_engram.disaggregation.nixl_transport import NixlTransport
    except ImportError as error:
        raise StartupError(f"The nixl transfer backend needs `pip install '.[nixl]'`: {error}") from None
    return NixlTransport(device)


def _settings(args: ServerArgs, config: ModelConfig, device: torch.device) -> dict[str, str]:
    """What shapes the state besides the weights, which may change and so are checked for each request."""
    family = msgspec.json.encode(msgspec.structs.replace(config.family, vision=None, drafts=0, draft_context=False))
    return {
        "model config": hashlib.sha256(family).hexdigest()[:16],
        "--dtype": config.dtype(args, device.type),
        "--round-wo-a-input": str(config.round_wo_a_input),
        "bounded replay": str(args.decoder_replay == "bounded"),
        "--disaggregation-transfer-backend": args.disaggregation_transfer_backend,
    }
