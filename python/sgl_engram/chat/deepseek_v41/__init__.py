"""DeepSeek-V4.1's prompts, and DSML, its markup for tool calls."""
