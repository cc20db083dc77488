r"""Trains a Keras model on pooled videos, and prints its global average precision (GAP).

    shardmill yt8m --input out/demo/inputs/frames --output out/videos \
        --vocabulary out/demo/inputs/vocabulary.csv --normalize zscore
    python train_video_keras.py out/videos

The model learns from the split `train`, and is measured on `validate/all`.
"""

import argparse
from typing import Any

import keras
import numpy as np

import shardmill


def gap(scores: np.ndarray, labels: np.ndarray, top: int = 20) -> float:
    """Returns the GAP of each video's `top` best guesses. Both arrays are [videos, classes]."""
    best = np.argsort(-scores, axis=1)[:, :top]
    confidences = np.take_along_axis(scores, best, axis=1).ravel()
    is_right = np.take_along_axis(labels, best, axis=1).ravel()[np.argsort(-confidences)]
    precisions = np.cumsum(is_right) / np.arange(1, len(is_right) + 1)
    return float((precisions * is_right).sum() / labels.sum())


def main(folder: str) -> None:
    options: dict[str, Any] = {
        "features": ["mean_rgb", "mean_audio"],
        "batch_size": 64,
        "as_supervised": True,
        "one_hot": True,
    }
    train = shardmill.load(folder, "train", shuffle=True, seed=0, **options)
    validate = shardmill.load(folder, "validate/all", **options)
    num_classes = shardmill.read_manifest(folder)["num_classes"]

    # A video can have several labels, so each class gets a sigmoid of its own.
    keras.utils.set_random_seed(0)
    rgb = keras.Input((1024,), name="mean_rgb")
    audio = keras.Input((128,), name="mean_audio")
    joined = keras.layers.Concatenate()([rgb, audio])
    scores = keras.layers.Dense(num_classes, activation="sigmoid")(joined)
    model = keras.Model({"mean_rgb": rgb, "mean_audio": audio}, scores)
    model.compile(keras.optimizers.Adam(0.003), "binary_crossentropy")
    model.fit(train, epochs=10, shuffle=False, verbose=2)  # `load` has shuffled already

    truth = np.concatenate([labels for _, labels in validate])
    trained = gap(model.predict(validate, verbose=0), truth)
    guessed = gap(np.random.default_rng(0).random(truth.shape), truth)
    print(f"GAP {trained:.2f}, and {guessed:.2f} by guessing")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train a Keras model on pooled videos.")
    parser.add_argument("folder", help="a data set that `shardmill yt8m` wrote")
    main(parser.parse_args().folder)
