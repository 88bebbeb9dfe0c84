"""Why an image cannot be used."""


class ImageError(ValueError):
    """Its message is meant for the client."""
