"""The readers: which records they give, as tf.data or as NumPy."""
