"""The stages that compute the statistics, and that make the saved transform with tf.Transform."""
