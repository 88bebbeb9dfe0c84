"""The front process: it checks, tokenizes, detokenizes and streams. Nothing here imports torch."""
