"""The errors and warnings that pmjoint raises, so that each kind can be caught or filtered."""


class PmjointError(Exception):
    """Base of every error that pmjoint raises on purpose."""


class DataError(PmjointError, ValueError):
    """A table cannot be read as meant. ``problems`` lists everything found wrong with it."""

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        if len(self.problems) == 1:
            return self.problems[0]
        return "\n- ".join([f"The data have {len(self.problems)} problems:", *self.problems])


class SpecError(PmjointError, ValueError):
    """A model description or an argument is impossible or misspelt."""


class FitError(PmjointError, RuntimeError):
    """A fit cannot be made, or cannot answer what it was asked."""


class StorageError(PmjointError, OSError):
    """A file is not a fit that this version can open, or cannot be written."""


class PmjointWarning(UserWarning):
    """Base of every warning that pmjoint gives."""


class DataWarning(PmjointWarning):
    """The data say little or nothing about part of the model."""


class ConvergenceWarning(PmjointWarning):
    """The draws may not represent the posterior."""


class ExtrapolationWarning(PmjointWarning):
    """A prediction reaches past the follow-up that the model has seen."""
