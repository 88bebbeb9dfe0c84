"""Chat templates: how a conversation becomes a prompt, and how the model's reply is taken apart."""
