"""What DeepSeek-V4 and V4.1 share: hyper-connected layers of windowed attention and experts, and DSpark."""
