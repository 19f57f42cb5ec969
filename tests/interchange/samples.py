"""Small files, written and read without the code under test."""

from pathlib import Path

import ml_dtypes  # noqa: F401 (it teaches NumPy the name "bfloat16")
import numpy as np


def text_file(content, name="vectors.txt"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def awkward_rows(count, width, dtype="float32"):
    """Every size that the type and a table allow, with both zeros and subnormals."""
    rng, dtype = np.random.default_rng(0), np.dtype(dtype)
    unsigned = np.dtype(f"u{dtype.itemsize}")
    top = np.array(65504 if dtype == np.float16 else 2.0**40, dtype).view(unsigned)
    bits = rng.integers(0, top, (count, width), unsigned, endpoint=True)
    bits.flat[:4] = 0, 0, 1, top
    bits.flat[1::2] |= unsigned.type(1 << 8 * dtype.itemsize - 1)
    return bits.view(dtype)


def import_words(client, name, words, rows=None, **options):
    rows = np.arange(2.0 * len(words), dtype=np.float32).reshape(-1, 2) if rows is None else rows
    np.savez("words.npz", words=words, rows=rows)
    return client.import_table(name, "words.npz", **options)


def exported_words(client, name):
    """In the export's order, with None for a row that has no word."""
    from pyarrow import parquet

    client.export_table(name, "words.parquet", overwrite=True)
    table = parquet.read_table("words.parquet")
    return table["word"].to_pylist() if "word" in table.column_names else [None] * len(table)
