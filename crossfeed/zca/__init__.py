"""ZCA whitening."""
