"""Handing a prefilled request over to a decode server."""
