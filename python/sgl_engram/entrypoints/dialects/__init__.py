"""The chat protocols. Each reads its requests into a `ChatRequest`, and formats the updates of a `ChatStream`."""
