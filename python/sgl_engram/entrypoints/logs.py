"""Logging for both processes. It leaves the root logger to whoever embeds an `Engine`."""

import logging

from sgl_engram.configs.server_args import ServerArgs


def configure_logging(args: ServerArgs, quiet: bool = False) -> None:
    """`quiet` is for a rank whose `info` lines would only repeat another's."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("[%(asctime)s %(levelname)s] %(message)s", "%Y-%m-%d %H:%M:%S"))
    without_info = args.log_level.replace("info", "warning")
    levels = {
        "sgl_engram": without_info if quiet else args.log_level,
        "sgl_kernel_ext": without_info if quiet else args.log_level,
        "uvicorn": (args.log_level_http or args.log_level).replace("info", "warning"),
        "sgl_engram.entrypoints.http.access_log": args.log_level_http or without_info,
        "sgl_engram.frontend.request_log": "info" if args.log_requests else without_info.replace("debug", "warning"),
    }
    for name, level in levels.items():
        logger = logging.getLogger(name)
        logger.setLevel(level.upper())
        if not logger.hasHandlers():
            logger.addHandler(handler)
