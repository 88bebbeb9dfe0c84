"""Why a grammar cannot be used."""


class GrammarError(ValueError):
    """Its message is meant for the client."""
