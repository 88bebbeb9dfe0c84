"""Logging for both processes. It leaves the root logger to whoever embeds an `Engine`."""

import logging


def configure_logging(level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("[%(asctime)s %(levelname)s] %(message)s", "%Y-%m-%d %H:%M:%S"))
    for package in ("sgl_engram", "sgl_kernel_ext"):
        logger = logging.getLogger(package)
        logger.setLevel(level.upper())
        if not logger.hasHandlers():
            logger.addHandler(handler)
