"""Every row shape, in every format, as people save it."""

import bz2
import csv
import gzip
import io
import json
import lzma
import time
from datetime import date

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

from nemo_rl_lite.data.readers.records import MAX_ROW_SIZE
from nemo_rl_lite.errors import UserError
from tests.data.fixtures import assistant, call, numbered, preview, text_of, tool, trained, user, write_jsonl

PAIRS = [
    ("Code?", "007"),
    ("Sodium?", "NA"),
    ('a, "b"; c\nd\te', "f\u2028g\u0085h é"),
    ("Sum?", "42"),
    ("Nil?", "null"),
]
SHAPES = {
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


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_gives_the_same_rows_however_it_is_saved(load, load_rows, tmp_path, shape):
    rows = [SHAPES[shape](*pair) for pair in PAIRS]
    clean = load_rows(rows)
    expected = [f"{q}{a}</s>" if shape == "text" else f"{a}<|im_end|>" for q, a in PAIRS]
    assert [trained(clean, index) for index in range(len(PAIRS))] == [[each] for each in expected]
    assert all(question in text_of(clean, index) for index, (question, _) in enumerate(PAIRS))
    for name, save in SAVED.items():
        (tmp_path / name).write_bytes(save(rows))
        assert preview(load(tmp_path / name).train) == preview(clean.train), name


def test_shapes_can_be_mixed_in_one_file(load, load_rows, tmp_path):
    rows = [make("q", "a") for shape, make in SHAPES.items() if shape not in ("text", "chat prompt")]
    expected = preview(load_rows(rows[:1]).train) * len(rows)
    assert preview(load_rows(rows).train) == expected
    blank = {name: "" for row in rows for name in row}
    (tmp_path / "a.csv").write_bytes(table([blank | row for row in rows]))
    assert preview(load(tmp_path / "a.csv").train) == expected


def test_spaces_after_commas_count_as_text_unless_the_header_has_them(load, tmp_path):
    for content, reply in [('question, answer\nq, "a, b"\n', "a, b</s>"), ("question,answer\nq, a\n", " a</s>")]:
        (tmp_path / "a.csv").write_text(content)
        assert trained(load(tmp_path / "a.csv", tokenizer={"chat_template": "none"})) == [reply]


def test_alpaca_input_system_column_and_content_parts(load_rows):
    parts = [{"type": "text", "text": "Add\n\n"}, {"type": "text", "text": "1 2"}]
    rows = [
        {"instruction": "Add", "input": "1 2", "output": 3, "system": "Be brief"},
        {"messages": [{"role": "system", "content": "Be brief"}, user(parts), assistant("3")]},
    ]
    alpaca, chat = preview(load_rows(rows).train)
    assert alpaca == chat


def test_sharegpt_function_calls(load_rows):
    function = {"name": "weather", "arguments": {"city": "Paris"}}
    turns = [("human", "a"), ("function_call", json.dumps(function)), ("observation", "warm"), ("gpt", "b")]
    messages = [
        user("a"),
        assistant("", tool_calls=[call(**function)]),
        {"role": "tool", "content": "warm"},
        assistant("b"),
    ]
    rows = [{"conversations": [{"from": who, "value": value} for who, value in turns]}, {"messages": messages}]
    first, second = preview(load_rows(rows).train)
    assert first == second


def test_d5_tools_with_different_parameters_get_no_null_keys(load, load_rows, tmp_path):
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
    saved, plain = load(tmp_path / "a.parquet", algorithm="grpo").train, load_rows(rows, algorithm="grpo").train
    for index in range(2):
        assert saved.prompt(index).columns == plain.prompt(index).columns
        assert saved.prompt(index).tokens.tolist() == plain.prompt(index).tokens.tolist()


def test_a_null_that_json_means_is_kept(load_rows):
    schema = tool("find", "city")
    schema["function"]["parameters"]["properties"] |= {"limit": {"default": None}, "zone": None}
    rows = [{"messages": [user("a"), assistant("", tool_calls=[call("find", {"limit": None})])], "tools": [schema]}]
    text = text_of(load_rows(rows))
    assert '"default": null' in text and '"limit": null' in text and "zone" not in text


def test_other_column_names_are_mapped(load, load_rows, tmp_path):
    expected = preview(load_rows([{"question": "q", "answer": "a"}]).train)
    other = tmp_path / "other.csv"
    other.write_text("Problem;Solution;answer\nq;a;wrong\n")
    assert preview(load(other, input_key="problem", output_key="solution").train) == expected
    assert (
        preview(load_rows([{"chat": [user("q"), assistant("a")], "output": "x"}], input_key="chat").train) == expected
    )
    both = load([other, write_jsonl(tmp_path / "b.jsonl", [{"text": "t"}])], text_key=["Solution", None])
    assert [trained(both, 0), trained(both, 1)] == [["a</s>"], ["t</s>"]]
    with pytest.raises(UserError, match=r"line 1: The row has no 'solutoin' \(data.train.output_key\)"):
        load_rows([{"question": "q", "answer": "a"}], output_key="solutoin")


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
def test_d10_a_bad_row_is_named_by_file_line_and_cause(load, tmp_path, row, cause):
    good = jsonl([{"text": "a", "pad": "b" * 80}] * 4010)  # several chunks, so the fault is met in a worker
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


def test_rows_are_read_alike_wherever_the_read_buffer_ends(load, tmp_path):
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
