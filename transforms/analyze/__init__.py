"""The analyze stage: statistics and the saved transform, from tf.Transform."""
