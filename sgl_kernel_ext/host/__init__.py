"""Getting at host memory from a GPU's streams."""
