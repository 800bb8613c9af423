"""The hidden folder in which the commands write their files."""

from crossfeed.loaders.files.atomic_write import drafts_beside as drafts_beside
