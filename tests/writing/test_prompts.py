import gzip

import pandas
import pytest

from dopamine_lm.errors import RunWarning, UserError
from dopamine_lm.lm.chats import Conversation
from dopamine_lm.writing.generation import Generation
from dopamine_lm.writing.prompts import read_prompts

ROWS = [{"prompt": 'Say "é", then\nstop', "topic": "a"}, {"prompt": "NA", "topic": ""}]


def read(tmp_path, name, content, column="prompt"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_prompts(tmp_path / name, column)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'prompt,topic\n"Say ""é"", then\nstop",a\nNA,\n'),
        ("a.CSV", '\ufeff\r\n,,\r\ntopic, Prompt ,\r\na,"Say ""é"", then\r\nstop",\r\n\r\n,NA,'),
        ("a.csv", 'prompt;topic\n"Say ""é"", then\nstop";a\nNA\n'),
        ("a.tsv", 'prompt\ttopic\n"Say ""é"", then\nstop"\ta\nNA\t\n'),
        ("a.jsonl", '\ufeff{"Prompt": "Say \\"é\\", then\\nstop", "topic": "a"}\r\n\r\n{"prompt": "NA", "topic": ""}'),
        ("a.json", '[\n{"prompt": "Say \\"é\\", then\\nstop", "topic": "a"},\n{"prompt": "NA", "topic": ""}\n]'),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content):
    assert read(tmp_path, name, content) == ROWS


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv.gz", gzip.compress('\ufeffprompt,topic\r\n"Say ""é"", then\r\nstop",a\r\nNA,\r\n'.encode())),
        ("a.TSV.GZ", gzip.compress('prompt\ttopic\n"Say ""é"", then\nstop"\ta\nNA\t\n'.encode())),
        ("a.csv", '\ufeffsep=,\r\nprompt,topic\r\n"Say ""é"", then\nstop",a\nNA,\n'),
        ("a.csv", '"sep=|"\nprompt|topic\n"Say ""é"", then\nstop"|a\nNA|\n'),
    ],
    ids=["csv.gz", "tsv.gz", "sep", "another sep"],
)
def test_a_table_may_be_gzipped_or_declare_its_delimiter(tmp_path, name, content):
    assert read(tmp_path, name, content) == ROWS


@pytest.mark.parametrize("title", ["Our prompts\n", "Our prompts;\n;\n", 'sep=;\n"Ours; all, new"\n# by Ann\n\n'])
def test_a_title_above_the_header_is_skipped(tmp_path, title):
    with pytest.warns(RunWarning, match=f"line {title.count(chr(10)) + 1} is the header"):
        assert read(tmp_path, "a.csv", f'{title}prompt;topic\n"Say ""é"", then\nstop";a\nNA\n') == ROWS


def test_a_header_of_two_lines_is_no_title(tmp_path):
    assert read(tmp_path, "a.csv", '"the\ntopic",prompt\na,b\n') == [{"the\ntopic": "a", "prompt": "b"}]


def test_parquet_gives_the_values_that_json_would(tmp_path):
    chats = [[{"role": "user", "content": "é", "name": "Ann"}], [{"role": "user", "content": "NA"}]]
    rows = [
        {"id": "a", "prompt": chats[0], "answer": 7, "tests": [1, 2]},
        {"id": "b", "prompt": chats[1], "answer": None, "tests": []},
    ]
    pandas.DataFrame(rows).astype({"answer": "Int64"}).set_index("id").to_parquet(tmp_path / "a.parquet")
    read_back = read_prompts(tmp_path / "a.parquet", "prompt")
    assert read_back == [row | {"prompt": Conversation(row["prompt"])} for row in rows]
    assert type(read_back[0]["answer"]) is int
    pandas.DataFrame(ROWS, index=[5, 3]).to_parquet(tmp_path / "a.parquet.gzip", compression="gzip")
    assert read_prompts(tmp_path / "a.parquet.gzip", "prompt") == ROWS


@pytest.mark.parametrize(
    ("content", "prompts"),
    [
        ('prompt\tn\n"Hello" she said\t1\n', ['"Hello" she said']),
        ('prompt\tn\n"Hello\t1\nshe said\t2\n6 feet 2"\t3\n', ['"Hello', "she said", '6 feet 2"']),
        ('prompt\tn\n"Hello"\t1\n', ['"Hello"']),
        ('prompt\tn\n"""Hello"" she said"\t1\n', ['"Hello" she said']),
        ('"prompt"\t"n"\n"Hello"\t"1"\n', ["Hello"]),
        ("prompt\nWell, then; go\n", ["Well, then; go"]),
        ('prompt\tn\n"Well, go"\t1\n"Hi" she said\t2\n"a\tb"\t3\n', ["Well, go", '"Hi" she said', "a\tb"]),
        ('prompt\tn\n"Hello"\t"1,5"\n', ['"Hello"']),
    ],
)
def test_a_tsv_keeps_what_was_typed_and_drops_a_spreadsheets_quotes(tmp_path, content, prompts):
    assert [row["prompt"] for row in read(tmp_path, "a.tsv", content)] == prompts


def test_a_quoted_cell_that_could_be_whole_rows_is_reported(tmp_path):
    with pytest.warns(RunWarning, match=r"a\.tsv, line 2, opens a quote.*read as text"):
        assert len(read(tmp_path, "a.tsv", 'prompt\tn\na\t"b\nc\td"\n')) == 2


def test_a_blank_cell_is_skipped_and_a_long_one_is_read(tmp_path):
    with pytest.warns(RunWarning, match=r"a\.csv, line 2: the prompt is blank.*skipped"):
        assert read(tmp_path, "a.csv", f"prompt,n\n ,1\n{'a' * 200_000},2\n") == [{"prompt": "a" * 200_000, "n": "2"}]


def test_a_text_file_has_a_prompt_a_line(tmp_path):
    assert read(tmp_path, "a.txt", "\ufeffone, two \r\n\r\nthree\u2028four") == [
        {"prompt": "one, two"},
        {"prompt": "three\u2028four"},
    ]
    assert read(tmp_path, "a.txt.gz", gzip.compress(b"one\ntwo\n")) == [{"prompt": "one"}, {"prompt": "two"}]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "\n\n", "holds no prompts"),
        ("a.txt", "é".encode("cp1252"), "is not UTF-8"),
        *((f"a.{kind}", '"prompt"\n"a"'.encode("utf-16-le"), "Save it as UTF-8") for kind in ("txt", "csv", "jsonl")),
        ("a.csv", "text,topic\na,b\n", r"line 1 \(the header\) needs one column 'prompt'.*prompt_column"),
        ("a.csv", "prompt\nWell, then\n", "line 2: more cells than the header"),
        ("a.csv", "text,kind\na,prompt\nb,reply\n", r"line 1 \(the header\) needs one column 'prompt'"),
        ("a.csv", "Ours\n\ntext,topic\na,b\n", r"line 3: more cells than the header, \['Ours'\].*is a title"),
        ("a.csv", "```csv\nprompt,n\na,1\n```\n", "more cells than the header, ..```csv"),
        ("a.csv", "sep=,\nprompt\nWell, then\n", "line 3: more cells than the header"),
        ("a.csv", gzip.compress(b"prompt\na\n", mtime=0), "if it is gzip, end its name in .gz"),
        ("a.csv.gz", gzip.compress(b"prompt\na\n", mtime=0)[:-9], "cannot be read: Compressed file ended"),
        ("a.txt.gz", "one\ntwo\n", "cannot be read: Not a gzipped file"),
        ("a.parquet", "prompt\nnot Parquet at all\n", "cannot be read: .*not a parquet file"),
        ("a.npz", b"PK\3\4\xff", "is a file of NumPy arrays. Prompts are read from .txt"),
        ("a.xlsx", b"PK\3\4\xff", "is a spreadsheet. Prompts are read from"),
        ("a.csv.zip", b"PK\3\4\xff", "is an archive that must be unpacked"),
        ("a.csv", "prompt,a,a\n1,2,3\n", "names a column twice"),
        ("a.csv", 'prompt\n"never closed\nb\n', "is not CSV"),
        ("a.jsonl", '"a"\n\n{"prompt": "b"\n', "line 3, is not JSON"),
        ("a.jsonl", '{"prompt": 7}', "line 1: 'prompt' should be a string or a list of messages, and is 7"),
        ("a.json", '["a", null]', "item 2 should be a string or an object"),
    ],
)
def test_a_bad_file_is_named(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, name, content)


def test_held_out_prompts_are_never_trained_on_whatever_their_order():
    prompts = [f"prompt {number % 50}" for number in range(100)]
    first, second = (Generation(each, lambda prompts, _: [0] * len(prompts)) for each in (prompts, prompts[::-1]))
    held_out = {row["prompt"] for row in first.evaluation}
    assert len(held_out) == 5 and held_out == {row["prompt"] for row in second.evaluation}
    assert len(first.train) == 90 and not held_out & {row["prompt"] for row in first.train}
