import tensorflow as tf
import tensorflow_transform as tft


def preprocessing_fn(inputs):
    rgb = inputs["mean_rgb"]
    return {
        "mean_rgb": tf.nn.l2_normalize(rgb, -1),
        "centred": rgb - tft.mean(rgb, reduce_instance_dims=False),
        "mean_audio": None,
    }
