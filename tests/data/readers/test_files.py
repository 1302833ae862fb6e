"""Every row format in every file format, as people save them."""

import bz2
import csv
import gzip
import io
import json
import lzma
import time
from datetime import date

import pandas
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

from nemo_rl_lite.data.readers.records import MAX_ROW_SIZE
from nemo_rl_lite.errors import UserError
from tests.data.fixtures import (
    ONE_ROW,
    assistant,
    call,
    numbered,
    preview,
    text_of,
    tool,
    trained,
    user,
    write_jsonl,
)

PAIRS = [
    ("Code?", "007"),
    ("Sodium?", "NA"),
    ('a, "b"; c\nd\te', "f\u2028g\u0085h é"),
    ("Sum?", "42"),
    ("Nil?", "null"),
]
FORMATS = {
    "messages": lambda q, a: {"messages": [user(q), assistant(a)]},
    "conversations": lambda q, a: {"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]},
    "prompt": lambda q, a: {"prompt": q, "completion": a},
    "chat prompt": lambda q, a: {"prompt": [user(q)], "completion": [assistant(a)]},
    "input": lambda q, a: {"input": q, "output": a},
    "instruction": lambda q, a: {"instruction": q, "input": "", "output": a},
    "question": lambda q, a: {"question": q, "answer": a},
    "text": lambda q, a: {"text": q + a},
}


def jsonl(rows, separator="\n"):
    return separator.join(json.dumps(row, ensure_ascii=False) for row in rows).encode()


def table(rows, delimiter=",", nested=json.dumps, **options):
    out = io.StringIO()
    cells = [[value if isinstance(value, str) else nested(value) for value in row.values()] for row in rows]
    csv.writer(out, delimiter=delimiter, lineterminator="\n", **options).writerows([list(rows[0]), *cells])
    return out.getvalue().encode()


def binary(write, rows):
    out = io.BytesIO()
    write(pyarrow.Table.from_pylist(rows), out)
    return out.getvalue()


def write_stream(rows, out):
    with pyarrow.ipc.new_stream(out, rows.schema) as writer:
        writer.write(rows)


def renamed(rows, rename):
    return [{rename(name): value for name, value in row.items()} for row in rows]


BOM = b"\xef\xbb\xbf"
SAVED = {
    "windows.jsonl": lambda rows: BOM + jsonl(rows, "\r\n") + b"\r\n",
    "blank-rows.jsonl": lambda rows: b"\n" + jsonl(rows, "\n \n{}\n"),
    "joined.jsonl": lambda rows: jsonl(rows, "\n\ufeff"),
    "upper-case.JSONL": lambda rows: jsonl(renamed(rows, str.upper)),
    "mixed-types.jsonl": lambda rows: jsonl([row | {"id": [1, "b", None, [2], {}][i]} for i, row in enumerate(rows)]),
    "number.jsonl": lambda rows: jsonl(rows).replace(b'"42"', b"42"),
    "array.json": lambda rows: BOM + json.dumps(rows, indent=2).replace("\n", "\r\n").encode(),
    "lines.json": jsonl,
    "a.jsonl.gz": lambda rows: gzip.compress(jsonl(rows)),
    "a.jsonl.zst": lambda rows: pyarrow.compress(jsonl(rows), "zstd", asbytes=True),
    "a.json.xz": lambda rows: lzma.compress(json.dumps(rows).encode()),
    "a.csv.bz2": lambda rows: bz2.compress(table(rows)),
    "a.csv": table,
    "excel.csv": lambda rows: BOM + table(rows, ";").replace(b"\n", b"\r\n") + b";;\r\n\r\n",
    "titled.csv": lambda rows: b"Export of 1 May, final\n\n" + table(renamed(rows, lambda name: f" {name.title()}")),
    "quoted.csv": lambda rows: b"sep=;\n" + table(rows, ";", quoting=csv.QUOTE_ALL),
    "pandas.csv": lambda rows: table([{"": str(i)} | row for i, row in enumerate(rows)], nested=repr),
    "joined.csv": lambda rows: table(rows[:2]) + BOM + table(rows[2:]),
    "a.tsv": lambda rows: table(rows, "\t"),
    "a.parquet": lambda rows: binary(pyarrow.parquet.write_table, rows),
    "a.parquet.gz": lambda rows: gzip.compress(binary(pyarrow.parquet.write_table, rows)),
    "file.arrow": lambda rows: binary(pyarrow.feather.write_feather, rows),
    "stream.arrow": lambda rows: binary(write_stream, rows),
}


@pytest.mark.parametrize("layout", ["columns", "index", "split", "table", "wrapped", "lists"])
def test_a_file_may_be_one_object_around_its_rows(load, load_rows, tmp_path, layout):
    rows = numbered(12)
    frame = pandas.DataFrame(rows)
    own = {"wrapped": {"version": "1", "data": rows}, "lists": frame.to_dict("list")}
    (tmp_path / "a.json").write_text(json.dumps(own[layout]) if layout in own else frame.to_json(orient=layout))
    assert preview(load(tmp_path / "a.json").train) == preview(load_rows(rows).train)


def test_a_file_with_several_splits_in_one_object_is_refused(load, tmp_path):
    (tmp_path / "a.json").write_text(json.dumps({"train": [ONE_ROW], "test": [ONE_ROW]}))
    with pytest.raises(UserError, match=r"rows under each of \['train', 'test'\]"):
        load(tmp_path / "a.json")


def test_a_quote_in_a_tsv_file_is_text_or_quoting_and_never_swallows_rows(load, load_rows, tmp_path):
    rows = [('"Hi," he said', "a"), ('"open', "b"), ("c", '5" tall'), ("two\nlines", "d")]
    lines = ["question\tanswer", *("\t".join(row) for row in rows[:3]), '"two\nlines"\td']
    (tmp_path / "a.tsv").write_text("\n".join(lines))
    assert preview(load(tmp_path / "a.tsv").train) == preview(
        load_rows([dict(zip(ONE_ROW, r, strict=True)) for r in rows]).train
    )
    (tmp_path / "b.tsv").write_text('question\tanswer\n"open\ta\nb\tc\nit is 5"\td\n')
    with pytest.raises(UserError, match=r"line 2: .*2 more lines that look like rows"):
        load(tmp_path / "b.tsv")


def test_a_number_is_trained_as_it_was_written_and_rewards_get_a_float(load, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"question": "Price?", "answer": 1.50}')
    assert trained(load(tmp_path / "a.jsonl")) == ["1.50<|im_end|>"]
    assert type(load(tmp_path / "a.jsonl", algorithm="grpo").train.prompt(0).columns["answer"]) is float


@pytest.mark.parametrize("row_format", FORMATS)
def test_every_format_gives_the_same_rows_however_it_is_saved(load, load_rows, tmp_path, row_format):
    rows = [FORMATS[row_format](*pair) for pair in PAIRS]
    clean = load_rows(rows)
    expected = [f"{q}{a}</s>" if row_format == "text" else f"{a}<|im_end|>" for q, a in PAIRS]
    assert [trained(clean, index) for index in range(len(PAIRS))] == [[each] for each in expected]
    assert all(question in text_of(clean, index) for index, (question, _) in enumerate(PAIRS))
    for name, save in SAVED.items():
        (tmp_path / name).write_bytes(save(rows))
        assert preview(load(tmp_path / name).train) == preview(clean.train), name


def test_formats_can_be_mixed_in_one_file(load, load_rows, tmp_path):
    rows = [make("q", "a") for row_format, make in FORMATS.items() if row_format not in ("text", "chat prompt")]
    expected = preview(load_rows(rows[:1]).train) * len(rows)
    assert preview(load_rows(rows).train) == expected
    blank = {name: "" for row in rows for name in row}
    (tmp_path / "a.csv").write_bytes(table([blank | row for row in rows]))
    assert preview(load(tmp_path / "a.csv").train) == expected


def test_spaces_after_commas_count_as_text_unless_the_header_has_them(load, tmp_path):
    for content, reply in [('question, answer\nq, "a, b"\n', "a, b</s>"), ("question,answer\nq, a\n", " a</s>")]:
        (tmp_path / "a.csv").write_text(content)
        assert trained(load(tmp_path / "a.csv", tokenizer={"chat_template": "none"})) == [reply]


def test_tools_with_different_parameters_get_no_null_keys(load, load_rows, tmp_path):
    rows = [
        {"messages": [user("a"), assistant("", tool_calls=[call("find", {key: "b"})])], "tools": [tool("find", key)]}
        for key in ("city", "zone")
    ]
    (tmp_path / "a.parquet").write_bytes(SAVED["a.parquet"](rows))
    from_parquet = load(tmp_path / "a.parquet")
    assert "null" not in text_of(from_parquet, 0) + text_of(from_parquet, 1)
    assert preview(from_parquet.train) == preview(load_rows(rows).train)


def test_mixed_types_saved_by_datasets_come_back_as_they_were(load, load_rows, tmp_path):
    import datasets

    rows = [
        {"prompt": "a", "tools": [tool("find", "city")], "answer": 7},
        {"prompt": "b", "tools": [tool("find", "zone")], "answer": "007"},
    ]
    datasets.Dataset.from_list(rows, on_mixed_types="use_json").to_parquet(tmp_path / "a.parquet")
    saved = load(tmp_path / "a.parquet", algorithm="grpo").train
    plain = load_rows(rows, algorithm="grpo").train
    for index in range(2):
        assert saved.prompt(index).columns == plain.prompt(index).columns
        assert saved.prompt(index).tokens.tolist() == plain.prompt(index).tokens.tolist()


def test_extra_columns_reach_rewards_unchanged(load, tmp_path):
    rows = [{"prompt": "a", "answer": 7, "tests": [{"x": None}]}, {"prompt": "b", "answer": "007", "Level": 1.5}]
    dated = {"question": "c", "output": "d", "day": date(2020, 1, 2)}
    (tmp_path / "b.parquet").write_bytes(SAVED["a.parquet"]([dated]))
    files = [write_jsonl(tmp_path / "a.jsonl", [*rows, {"prompt": [user("e")]}]), tmp_path / "b.parquet"]
    got = load(files, algorithm="grpo").train
    empty = dict.fromkeys(["answer", "tests", "Level", "output", "day"])
    assert got.columns == set(empty)
    assert [(got.prompt(i).content, got.prompt(i).columns) for i in range(4)] == [
        ("a", empty | {"answer": 7, "tests": [{"x": None}]}),
        ("b", empty | {"answer": "007", "Level": 1.5}),
        ([user("e")], empty),
        ("c", empty | {"output": "d", "answer": "d", "day": date(2020, 1, 2)}),
    ]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (b'{"question": "a", "answer": "b}', "not valid JSON"),
        (b'{"question": "a", "answer": "b"', "not valid JSON"),
        (b'"a string"', "must be a JSON object"),
        (b'{"question": "caf\xe9", "answer": "b"}', "not UTF-8"),
        (b'{"question": "\\ud83d", "answer": "b"}', "half of a character"),
        (b'{"query": "a"}', r"No column holds a prompt.*'query'.*input_key"),
        (b'{"question": "a", "anwser": "b"}', "no value for 'answer'"),
        (b'{"question": {"a": 1}, "answer": "b"}', "'question' must be text"),
        (b'{"Question": "a", "QUESTION": "b", "answer": "c"}', "differ only in letter case"),
        (b'{"messages": "hello"}', "must be a JSON list"),
        (b'{"messages": [{"role": "robot", "content": "a"}]}', "role must be"),
        (b'{"messages": [{"role": "user", "text": "a"}]}', "has no content"),
        (b'{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "Only text"),
    ],
)
def test_a_bad_row_is_named_by_file_line_and_cause(load, tmp_path, row, cause):
    good = jsonl(
        [{"text": "a", "pad": "b" * 80}] * 4010
    )  # several chunks and read buffers, across which lines are counted
    (tmp_path / "bad.jsonl").write_bytes(b"\n" + good + b"\n" + row + b"\n" + good)
    with pytest.raises(UserError, match=rf"bad\.jsonl, line 4012: .*{cause}"):
        load(tmp_path / "bad.jsonl")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b'question,answer\n"a\nb",c\nd,e,f\n', "line 4: The row has 3 cells and the header has 2"),
        ("a.csv", b'question,answer\na,b\n"c,d\ne,f\n', "line 3: A quote is not closed"),
        ("a.csv", b"question,answer,answer\na,b,c\n", "line 1: .*'answer' twice"),
        ("a.csv", b"body,kind\nhello,text\nworld,image\n", "line 1: No column holds a prompt.*'body'"),
        ("a.csv", "question,answer\na,b\n".encode("utf-16"), "line 1: The text is not UTF-8"),
        ("a.json", b'[{"text": "a"},\n{"text": "b"},', "line 2: The file ends before its array does"),
        ("a.jsonl", b"\n", "has no rows"),
        ("a.jsonl.gz", gzip.compress(jsonl(numbered(50)))[:-20], "cannot be read"),
        ("a.parquet", b"version 1 of a pointer to a large file", "cannot be read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_is_refused(load, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        load(tmp_path / name)


def test_rows_are_read_alike_wherever_the_read_buffer_ends(load, tmp_path, monkeypatch):
    monkeypatch.setattr("nemo_rl_lite.data.build._FEW_CHUNKS", 1000)  # starting the encoding processes takes seconds
    rows = [{"prompt": "a", "id": i, "more": ['é\\"' * (i % 7), True, None, -1.5e-7] * 40} for i in range(1500)]
    (tmp_path / "a.json").write_text(json.dumps(rows))
    got = load(tmp_path / "a.json", algorithm="grpo").train
    assert [{"prompt": "a"} | got.prompt(i).columns for i in range(len(got))] == rows


@pytest.mark.parametrize("name", ["lines.json", "a.csv", "a.parquet"])
def test_a_huge_row_is_refused_quickly(load, load_rows, tmp_path, name):
    load_rows([{"text": "loads the tokenizer"}])
    (tmp_path / name).write_bytes(SAVED[name]([{"text": "a"}, {"text": "a " * MAX_ROW_SIZE}]))
    start = time.process_time()
    with pytest.raises(UserError, match=r"(line|row) \d: The row has more than 8,000,000 characters"):
        load(tmp_path / name)
    assert time.process_time() - start < 2
