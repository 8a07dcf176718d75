"""Conversations: their messages, and their way through a chat template."""
