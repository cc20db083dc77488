"""The parts of `load`, which import TensorFlow."""
