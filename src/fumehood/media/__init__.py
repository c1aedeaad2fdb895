"""Images, sound and video for a model: as text that programs find in them, or directly."""

from fumehood.media.attachments import Media, attach
from fumehood.media.reading import Choices
from fumehood.media.types import Attachment, Part, Passage, Piece

__all__ = ["Attachment", "Choices", "Media", "Part", "Passage", "Piece", "attach"]
