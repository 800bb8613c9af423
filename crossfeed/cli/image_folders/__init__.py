"""What the commands need to know about folders of images."""
