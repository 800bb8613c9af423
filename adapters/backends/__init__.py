"""Turn host arrays into each framework's own arrays, on its devices."""
