"""An explanation that carries the interactive page."""

from pathsum.questions.view import with_page

__all__ = ["with_page"]
