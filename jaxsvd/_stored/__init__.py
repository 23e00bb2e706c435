"""What pickles hold, now and in earlier releases. Importing this registers both."""

from jaxsvd._stored import current, exported, format1

__all__ = ["current", "exported", "format1"]
