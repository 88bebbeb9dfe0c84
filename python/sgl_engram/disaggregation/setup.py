"""Making a server one half of a prefill/decode pair."""

import functools
import hashlib
import logging
import os

import msgspec
import torch

from sgl_engram.configs.allowed_hosts import AllowedHosts
from sgl_engram.configs.errors import StartupError
from sgl_engram.configs.model_config import ModelConfig
from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.disaggregation.connection import Credentials, Timeouts
from sgl_engram.disaggregation.decode import KVReceiver
from sgl_engram.disaggregation.pool_copies import Exporter, Importer
from sgl_engram.disaggregation.prefill import KVSender
from sgl_engram.disaggregation.transport import TcpTransport, Transport
from sgl_engram.model_executor.model_runner import ModelRunner
from sgl_engram.protocol.channel import Channel
from sgl_engram.protocol.listening import allow_many_connections, listen

logger = logging.getLogger(__name__)

_BACKLOG = 4096


def disaggregate(
    args: ServerArgs, config: ModelConfig, runner: ModelRunner, channel: Channel
) -> tuple[Channel, Importer | None, Exporter | None]:
    """The channel that the event loop uses in place of the front's, and what it calls between steps."""
    if args.disaggregation_mode == "null":
        return channel, None, None
    decodes = args.disaggregation_mode == "decode"
    if runner.parallel.layout.rank:
        divided = any(pool.heads > 1 for pool in runner.pools.spec.pools)
        if decodes:
            return channel, Importer(runner, None), None
        return channel, None, Exporter(runner, None) if divided else None
    allow_many_connections()
    identify = functools.partial(_identity, args, config, runner)
    own = Credentials(args.disaggregation_secret or "", identify, args.weight_version)
    if not own.secret and not _is_local(args):
        logger.warning("Without --disaggregation-secret, anyone on the network can pose as the other server.")
    transport = _transport(args, runner.pools.device)
    timeouts = Timeouts(args.disaggregation_bootstrap_timeout, args.disaggregation_waiting_timeout)
    if decodes:
        hosts = AllowedHosts(args.disaggregation_allowed_hosts or "")
        gate = KVReceiver(channel, runner.pools, config, own, transport, hosts, timeouts)
        return gate, Importer(runner, gate), None
    listener = listen(args.host, args.disaggregation_bootstrap_port, _BACKLOG)
    logger.info("Decode servers are awaited on port %d.", listener.getsockname()[1])
    source = KVSender(channel, runner.pools.spec, listener, own, transport, timeouts)
    return source, None, Exporter(runner, source)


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


def _identity(args: ServerArgs, config: ModelConfig, runner: ModelRunner, version: str) -> dict[str, str]:
    """Releases may share a config, so a few of the weights are part of a model's name."""
    sample = runner.model.embed(torch.arange(64, device=runner.pools.device))
    shape = msgspec.json.encode(msgspec.structs.replace(config.family, vision=None, drafts=0, draft_context=False))
    return {
        "model": hashlib.sha256(shape + sample.float().cpu().numpy().tobytes()).hexdigest()[:16],
        "--weight-version": version,
        "--dtype": str(sample.dtype).removeprefix("torch."),
        "--round-wo-a-input": str(args.round_wo_a_input),
        "bounded replay": str(args.decoder_replay == "bounded"),
        "--disaggregation-transfer-backend": args.disaggregation_transfer_backend,
    }
