"""The parts of `TokenizerManager`. Nothing here imports torch."""
