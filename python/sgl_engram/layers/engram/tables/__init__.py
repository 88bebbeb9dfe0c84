"""The places where an Engram table can live. All of them return the same values."""
