import pytest

from dopamine_lm.data.prompts import read_prompts
from dopamine_lm.errors import RunWarning, UserError
from dopamine_lm.tasks.generation import Generation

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
    ("content", "prompts"),
    [
        ('prompt\tn\n"Hello" she said\t1\n', ['"Hello" she said']),
        ('prompt\tn\n"Hello\t1\nshe said\t2\n6 feet 2"\t3\n', ['"Hello', "she said", '6 feet 2"']),
        ('prompt\tn\n"Hello"\t1\n', ['"Hello"']),
        ('prompt\tn\n"""Hello"" she said"\t1\n', ['"Hello" she said']),
        ('"prompt"\t"n"\n"Hello"\t"1"\n', ["Hello"]),
        ("prompt\nWell, then; go\n", ["Well, then; go"]),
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


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "\n\n", "holds no prompts"),
        ("a.txt", "é".encode("cp1252"), "is not UTF-8"),
        *((f"a.{kind}", '"prompt"\n"a"'.encode("utf-16-le"), "Save it as UTF-8") for kind in ("txt", "csv", "jsonl")),
        ("a.csv", "text,topic\na,b\n", r"line 1 \(the header\) needs one column 'prompt'.*prompt_column"),
        ("a.csv", "prompt\nWell, then\n", "line 2: more cells than the header"),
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
