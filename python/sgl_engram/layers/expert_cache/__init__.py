"""A cache of routed experts on the device, filled from host memory and from the checkpoint. It changes no bit."""
