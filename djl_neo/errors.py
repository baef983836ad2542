"""The failures that we explain. A message is one line: what was given, why it cannot work, and what would."""


class NeoError(Exception):
    """A failure whose message is all that the user needs, so no traceback is shown."""

    exit_status = 1


class InputError(NeoError):
    """The request, or a file that it names, is wrong."""

    exit_status = 2


class RuntimeRefusal(InputError):
    """The installed runtime, asked before a build, would not load its result."""


class Interrupted(NeoError):
    """A build was stopped from outside, so a later one may go on from where it was."""


class QualityError(NeoError):
    """The quantized model lost more than the quality limit allows."""

    exit_status = 3
