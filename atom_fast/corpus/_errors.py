"""What can be wrong with a corpus or its inputs."""

from atom_fast._base.pickles import PickledByName


class CorpusError(PickledByName, ValueError, once_in="corpus"):
    """An input, a setting or a corpus cannot be used. The message says which, and why."""


class Broken(Exception):
    """A document or a file that `skip_bad` may leave out. `cause` is its key in the manifest."""

    def __init__(self, cause: str, message: str, lines_in: int = 0) -> None:
        super().__init__(cause, message, lines_in)
        self.cause, self.message, self.lines_in = cause, message, lines_in
