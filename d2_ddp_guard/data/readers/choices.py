"""Holds the user's choices for a path that can be read in more than one way."""

from dataclasses import asdict, dataclass


@dataclass(frozen=True, kw_only=True)
class Choices:
    """Holds the values of `--images`, `--read-as`, `--class-from` and `--image-from`."""

    images: str | None = None
    read_as: str | None = None
    class_from: str | None = None
    image_from: str | None = None

    def flags(self) -> list[str]:
        """Returns the words that make the same choices in a `d2-guard` command."""
        chosen = {name: value for name, value in asdict(self).items() if value is not None}
        return [word for name, value in chosen.items() for word in (f"--{name.replace('_', '-')}", value)]
