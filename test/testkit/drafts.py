"""Speculation that verifies every draft, so that a test's steps do not depend on timing."""

from sgl_engram.configs.server_args import flag_name

DRAFTS = {"speculative_algorithm": "dspark", "speculative_verify": "static"}
DRAFT_FLAGS = tuple(part for name, value in DRAFTS.items() for part in (flag_name(name), value))
