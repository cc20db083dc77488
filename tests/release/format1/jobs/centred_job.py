"""A job of one's own whose preprocessing_fn has an analyzer. A line is `name,kind,a,b,c`."""

from beam_jobs import Feature, FileJob, Schema


class Centred(FileJob):
    """Three positive numbers to their centred logarithms."""

    name = "centred"
    patterns = ("*.txt",)

    def schema(self):
        features = [
            Feature("x", shape=(3,), axes=("channel",)),
            Feature("kind", "int64", label=True),
            Feature("name", "string"),
        ]
        return Schema.of(features, classes=["low", "high"])

    def records(self, source):
        for _, line in source.lines():
            if line:
                name, kind, *numbers = line.split(",")
                yield {"x": [float(n) for n in numbers], "kind": int(kind), "name": name}

    def preprocessing_fn(self, inputs):
        import tensorflow as tf
        import tensorflow_transform as tft

        logarithm = tf.math.log(inputs["x"])
        return {"x": logarithm - tft.mean(logarithm)}


if __name__ == "__main__":
    Centred.main()
