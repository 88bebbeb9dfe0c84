"""Requests, row plans, and the batches that the scheduler and the model see."""
