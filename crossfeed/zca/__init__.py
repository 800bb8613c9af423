"""ZCA whitening."""

from crossfeed.zca.transform import ZCA

__all__ = ["ZCA"]  # Pickles name it here.
