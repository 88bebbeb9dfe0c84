"""The parts that the scheduler owns."""
