"""Work with Keras, torch's workers, distributed engines and tf.data service."""
