"""The chat protocols. Each reads its requests into a `Chat`, and formats the updates of a `ChatStream`."""
