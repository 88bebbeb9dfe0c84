"""The two halves of a request's life: `TokenizerManager` in the front process, `Scheduler` in its own."""
