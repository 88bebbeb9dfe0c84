"""Pools of model state, and the prefix cache over them."""
