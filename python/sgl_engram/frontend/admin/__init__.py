"""The front's side of the calls that change the server. Nothing here imports torch."""
