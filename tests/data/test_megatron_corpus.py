"""Megatron's `.bin`/`.idx`, in both directions."""

from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder

from nemo_rl_lite.errors import UserError
from tests.data.fixtures import numbered, preview


def write_corpus(prefix, first, documents=40, dtype=np.uint16):
    """Documents of ten tokens, counting up from `first`."""
    builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype)
    for document in np.arange(first, first + 10 * documents).reshape(-1, 10):
        builder.add_document(document, [10])
    builder.finalize(f"{prefix}.idx")
    return prefix


def test_megatron_reads_the_cache(load_rows, tmp_path):
    rows = load_rows(numbered(12)).train
    [index] = tmp_path.glob("cache/*/*/*/tokens.idx")
    tokens = IndexedDataset(str(index.with_suffix("")))
    masks = IndexedDataset(str(index.parent / "notes"))
    assert [(tokens[i].tolist(), masks[i].tolist()) for i in range(len(tokens))] == preview(rows)


def test_a_corpus_trains_each_token_at_most_once_in_full_windows(load, tmp_path):
    rows = load(f"{write_corpus(tmp_path / 'a', 0)}.bin", max_length=17).train
    assert rows.lengths.tolist() == [17] * (399 // 16)
    assert all(mask == [False] + [True] * 16 for _, mask in preview(rows))
    targets = [token for tokens, _ in preview(rows) for token in tokens[1:]]
    assert len(set(targets)) == len(targets)
    pairs = [pair for tokens, _ in preview(rows) for pair in pairwise(tokens)]
    assert all(after == before + 1 for before, after in pairs if before % 10 != 9)


@pytest.mark.parametrize("layout", ["one source", "blend", "unweighted", "per split"])
def test_corpora_never_wait_at_a_barrier(load, tmp_path, monkeypatch, no_barrier, layout):
    one = write_corpus(tmp_path / "a", 0)
    two = write_corpus(tmp_path / "b", 1000, dtype=np.int32)
    data = {"validation": {"data_path": str(two)}} if layout == "per split" else {}
    options = {"blend": {"path": [one, two], "weights": [3, 1]}, "unweighted": {"path": [one, two]}}
    options = options.get(layout, {"path": one}) | {"max_length": 17}
    load(one, max_length=5)  # so that it is the corpus that the cache lacks, not the tokenizer
    with pytest.raises(UserError, match=f"no cache of {one}(.|\n)*dry_run=true"):
        load(**options, data=data | {"fast_cache_load": True})
    slow = load(**options, data=data)
    monkeypatch.setattr("hashlib.file_digest", lambda *_: pytest.fail("A fast load hashed a file."))
    monkeypatch.setattr("numpy.save", lambda *_, **__: pytest.fail("A fast load built an index."))
    fast = load(**options, data=data | {"fast_cache_load": True})
    assert preview(fast.train) == preview(slow.train)
    shares = {"blend": {0: 36, 1: 12}, "unweighted": {0: 24, 1: 24}}.get(layout, {0: 24})
    assert Counter(tokens[0] // 1000 for tokens, _ in preview(fast.train)) == shares
    assert layout != "per split" or preview(fast.validation) == preview(slow.validation) != preview(slow.train)


def test_a_corpus_that_changes_under_its_path_is_indexed_again(load, tmp_path):
    assert len(load(write_corpus(tmp_path / "a", 0), max_length=17).train) == 24
    assert len(load(write_corpus(tmp_path / "a", 0, documents=20), max_length=17).train) == 12


def test_an_unusable_corpus_is_refused(load, tmp_path):
    prefix = write_corpus(tmp_path / "a", 0)
    with pytest.raises(UserError, match="token id 399"):
        load(prefix, max_length=17, vocab_size=399)
    with pytest.raises(UserError, match="400 tokens, too few"):
        load(prefix, max_length=401)
    (tmp_path / "a.bin").write_bytes(b"\0" * 20)
    with pytest.raises(UserError, match=r"has 10 tokens, and its \.idx lists 400"):
        load(prefix, max_length=17)
    (tmp_path / "a.idx").write_bytes(b"something else")
    with pytest.raises(UserError, match="not a Megatron corpus"):
        load(prefix, max_length=17)
