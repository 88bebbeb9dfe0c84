"""Speed measurements. They need a GPU, and are not tests."""
