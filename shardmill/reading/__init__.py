"""The readers `load`, `iter_examples` and `source`, and the functions that go with them.

A reader first turns its arguments into a `Selection` of records (`selection`, `subsets`). It then
fetches their bytes (`slices`) in some order (`order`), and decodes them as NumPy arrays (`arrays`)
or as tensors (`tensors`). Only `tf_data` and `tensors` import TensorFlow. `mixing` combines several
NumPy readers, which `mix_checks` has compared.
"""
