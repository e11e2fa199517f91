"""Goes once studies/ imports this from files/."""

from ...files.captured_attention import attention_of as attention_of
