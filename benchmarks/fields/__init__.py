"""Windows and patches, beside the dataset class that each field uses today."""
