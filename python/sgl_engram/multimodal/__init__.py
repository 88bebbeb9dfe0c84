"""From the images that requests name to pixels on a canvas. Nothing here imports torch."""
