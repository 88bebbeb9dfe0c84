"""The prompts of DeepSeek-V4.1 and V4, and DSML, their markup for tool calls."""
