"""Each module times one family of ops at the published widths."""
