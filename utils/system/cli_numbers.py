"""Numbers that keep their command-line text, so that `data_root=2024.10` stays a path."""


class CliNumber:
    """Mixin that stores the `text` from which a number was parsed."""

    def __init__(self, text: str) -> None:
        self.text = text


class CliInt(CliNumber, int):
    pass


class CliFloat(CliNumber, float):
    pass
