"""Settings, model descriptions and state declarations. Nothing here imports torch."""
