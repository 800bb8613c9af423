"""Find TFRecord files, and recognise them by name or by content."""

import functools

from crossfeed.loaders.tfrecord import names

find = functools.partial(names.find_record_files, remote=None)
has_name = names.has_usual_name
has_content = names.holds_records
