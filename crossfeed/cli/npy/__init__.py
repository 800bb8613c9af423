"""What the commands need to know about .npy and .npz files."""
