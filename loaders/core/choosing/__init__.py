"""Works out which samples belong together: classes, units, splits and folds."""
