"""How datasets are cut into samples: groups, series, windows and patches."""
