"""Run a plan as a `tf.data.Dataset`."""
