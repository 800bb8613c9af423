"""The one warning about a dropped short batch that is all there is."""

import warnings

from crossfeed.errors import DataWarning, callers_level


def warn_of_empty_epochs(samples: int, batch_size: int) -> None:
    """Warns if dropping the short batch drops all samples, which a tiny validation set may mean."""
    if 0 < samples < batch_size:
        warnings.warn(
            f"Every epoch will be empty: {samples} samples do not fill a batch of {batch_size}, "
            "and a short batch is dropped. Use a smaller batch_size, or leave out "
            "drop_remainder=True and last_batch='drop'.",
            DataWarning,
            stacklevel=callers_level(),
        )
