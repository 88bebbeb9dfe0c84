"""What the front process and the scheduler say to each other. Nothing here imports torch."""
