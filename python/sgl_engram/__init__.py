"""An inference server for DeepSeek-V4.1-Flash and its Engram n-gram memory."""

__version__ = "0.1.0"
