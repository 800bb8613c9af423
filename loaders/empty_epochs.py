"""The one refusal of a dropped short batch that is all there is."""


def refuse_empty_epochs(samples: int, batch_size: int) -> None:
    """Raises if dropping the short batch would drop all of these samples."""
    if 0 < samples < batch_size:
        raise ValueError(
            f"Every epoch would be empty: {samples} samples do not fill a batch of {batch_size}, "
            "and a short batch is dropped. Use a smaller batch_size, or leave out "
            "drop_remainder=True and last_batch='drop'."
        )
