"""In preparation."""

__all__: list[str] = []
