"""Files as people save them give the same tasks, or an error that names the line and the cause."""

import gzip
import json
import sys

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tests.data.files import PAIRS, lines, load, parquet, table
from tests.support import shared

from forkgym import Environment, GymError, Task
from forkgym.data.file_and_row_types import File
from forkgym.data.task_loading import read_tasks

ROWS = [{"question": question, "answer": answer} for question, answer in PAIRS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")

    def read(name, content, cls=Environment, **columns):
        return load(folder / name, content, cls, **columns)

    return read


def pairs(tasks):
    return [(task.data["prompt"], task.private["answer"]) for task in tasks]


SAME = {
    "plain.csv": table(),
    "bom.csv": table().encode("utf-8-sig"),
    "crlf.csv": table().replace("\n", "\r\n"),
    "cr.csv": table().replace("\n", "\r"),
    "utf16.csv": table("\t").encode("utf-16"),
    "semicolons.CSV": table(";"),
    "pipes.csv": table("|"),
    "tabs.tsv": table("\t"),
    "commas.tsv": table(),
    "hint.csv": "sep=;\n" + table(";"),
    "blank.csv": "\n,\n" + table().replace("Big", " , \n\nBig") + ",\n\n",
    "title.csv": "My questions\nExported by Ann, in May\n\n" + table(),
    "padded-title.csv": "Question;\n;\n" + table(";"),
    "case.csv": table(header=("PROBLEM ", "Answer")),
    "index.csv": table(header=("", "prompt", "answer", ""), rows=[(7, *p, "") for p in PAIRS]),
    "bom.jsonl": JSONL.encode("utf-8-sig"),
    "utf16.jsonl": JSONL.replace("\n", "\r\n\r\n").encode("utf-16"),
    "numbers.jsonl": JSONL.replace('"2.50"', "2.50").replace(f'"{"1" * 30}"', "1" * 30),
    "zipped.jsonl.gz": gzip.compress(JSONL.encode(), mtime=0),
    "lines.json": JSONL,
    "list.json": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}).replace('"2.50"', "2.50"),
    "plain.parquet": parquet(ROWS),
}


@pytest.mark.parametrize("name", SAME)
def test_every_way_of_saving_gives_the_same_tasks(read, name):
    tasks = read(name, SAME[name])
    assert pairs(tasks) == PAIRS
    assert tasks == read("reference.jsonl", JSONL)


TEXT = st.text('ab ,;|\t"\n\u2028é0', min_size=1).filter(str.strip)


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.lists(st.tuples(TEXT, TEXT), min_size=1, max_size=5), st.sampled_from(",;\t|"))
def test_any_text_survives_any_delimiter(read, rows, delimiter):
    assert pairs(read("any.csv", table(delimiter, rows=rows))) == rows


GOOD = '{"prompt": "a", "answer": 1}\n'
BAD = {
    "cut.jsonl": (GOOD + '\n{"prompt": "b"\n' + GOOD, "line 3: .*not valid JSON"),
    "cut.json": ("[\n" + GOOD, "line 3: .*cut off"),
    "text.jsonl": (GOOD + '"b"', "line 2: A row must be an object"),
    "empty-row.jsonl": ("{}\n" + GOOD, "line 1: This row is empty"),
    "twice.jsonl": (GOOD + '{"answer": 1, "answer": 2}', "line 2: .*'answer' twice"),
    "deep.jsonl": ('{"prompt": ' + "[" * 100_000, "line 1: .*not valid JSON"),
    "no-prompt.jsonl": ('{"answer": 2}\n' + GOOD, "line 1: This row has no prompt"),
    "nan.jsonl": (GOOD + '{"prompt": "b", "answer": NaN}', "line 2: This row has no answer"),
    "reply.jsonl": (
        lines({"messages": [*CHAT, {"role": "assistant", "content": "4"}]}),
        "line 1: The prompt ends with the assistant's reply",
    ),
    "mute.jsonl": (lines({"prompt": [{"role": "user", "content": ""}]}), "line 1: .* is empty"),
    "role.jsonl": (lines({"prompt": [{"from": "human"}]}), "line 1: Each message"),
    "case.jsonl": (lines({"Answer": 1, "ANSWER": 2}), "line 1: Both 'Answer' and 'ANSWER'"),
    "comma.csv": (table() + "a,1,000\n", "line 6: The header has 2 cells, and this row 3"),
    "spilled.csv": ("prompt,answer,,\na,1,000,\n", "line 2: The column of '000' has no name"),
    "footer.csv": (table() + "Total\n", "line 6: .*this row 1"),
    "quote.csv": ('prompt,answer\na,1\n"b,2\nc,3\n', "line 3: A quote"),
    "blank-prompt.csv": (table() + " ,1\n", "line 6: The prompt is empty"),
    "blank-answer.csv": (table() + "a,\n", "line 6: This row has no answer"),
    "joined.csv": (table() * 2, "line 6: This row repeats the header"),
    "twice.csv": ("prompt,answer,answer\na,1,2", "line 1: Two columns"),
    "array.csv": (table(rows=[(str(CHAT).replace("}, ", "}\n "), 1)]), "line 2: .*like chat"),
    "acts.csv": ("text,act,next\nHi,a,b\nWhy?,question,answer\nSo,a,b", "line 1: .*line 3 could"),
    "topic.csv": ("Topic,Problem\nQuestion,Answer\n1+1,2\n", "line 1: .*line 2 could be"),
    "no-header.csv": ("Capital of Peru?,Lima\nAnd of Chad?,N'Djamena", "line 1: .*Add a header"),
    "numbers.csv": ("two,2\nsix,6\n", "line 1: '2' looks like data"),
    "inches.tsv": ('prompt\tanswer\n"Twas\t2\n1+1\t2\nIn cm: 5"\t12.7', "line 2: .*joins 3 lines"),
    "constant.csv": (
        "prompt,question,answer\nSolve.,1+1,2\nSolve.,2+2,4",
        "line 3: .*same 'prompt' as line 2, and another 'question'.*--prompt-column",
    ),
    "formula.csv": ("prompt,answer\na,1\nb,#N/A", "line 3: .*spreadsheet's error"),
    "splits.json": ('{"train": [{"prompt": "a"}], "test": []}', "line 1: .*holds the splits"),
    "latin.csv": (table().encode("cp1252"), "line 2: This is not UTF-8"),
    "header.csv": ("prompt,answer\n", "has no rows"),
    "empty.json": ("", "has no rows"),
    "null.parquet": (parquet([*ROWS, {"answer": "1"}]), "row 4: The prompt is empty"),
    "cut.parquet": (parquet(ROWS)[:-9], "Cannot read .* as Parquet"),
    "cut.csv.gz": (gzip.compress(b"prompt", mtime=0)[:-9], "Cannot read"),
    "book.xlsx": (b"PK", "Cannot tell the format"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_refused_with_its_line_and_the_cause(read, name):
    content, message = BAD[name]
    with pytest.raises(GymError, match=message) as caught:
        read(name, content)
    assert name in str(caught.value)


def test_tables_with_one_column_or_unknown_names_lose_no_row(read, caplog):
    prompts = ["Why, then?", "answer", "a, b, c"]
    tasks = read("one.csv", "\n".join(["Prompt", *prompts]))
    assert [task.data["prompt"] for task in tasks] == prompts
    tasks = read("own.csv", "Walks\nstart;goal\n1,5;2\n3;answer\n")
    assert [task.data for task in tasks] == [
        {"start": "1,5", "goal": "2"},
        {"start": "3", "goal": "answer"},
    ]
    assert "line 3: '1,5' and its like are kept as text" in caplog.text
    tasks = read("indexed.csv", ",goal\n0,5\n1,6\n2,7\n")
    assert [task.data for task in tasks] == [{"goal": goal} for goal in "567"]


def test_parquet_numbers_become_text_without_noise(read):
    for kind in (pa.float32(), pa.float64()):
        numbers = pa.table({"prompt": [1, 2], "answer": pa.array([0.1, 1e-7], kind)})
        assert pairs(read("n.parquet", parquet(numbers))) == [("1", "0.1"), ("2", "0.0000001")]


def test_named_columns_replace_the_usual_ones_and_a_wrong_name_gets_a_hint(read):
    row = lines({"Q": "a", "prompt": "no", "answer": "no", "meta": {"Gold": 5, "level": 2}})
    (task,) = read("named.jsonl", row, prompt_column="q", answer_column="meta.gold")
    assert (task.data, task.private) == ({"prompt": "a", "meta": {"level": 2}}, {"answer": "5"})
    with pytest.raises(GymError, match=r"line 1: .*Did you mean 'meta.Gold'"):
        read("named.jsonl", row, answer_column="meta.golf")


def test_verl_nemo_gym_and_a_cell_of_json_give_the_same_conversation(read):
    verl = {"prompt": CHAT, "reward_model": {"style": "rule", "ground_truth": "025"}}
    (task,) = read("verl.parquet", parquet([verl]))
    assert task.data == {"prompt": CHAT, "reward_model": {"style": "rule"}}
    assert task.private == {"answer": "025"}
    user = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hi"}]}
    for request in (
        {"input": CHAT, "tools": None, "instructions": None},
        {"input": "Hi", "instructions": "Be brief."},
        {"input": [{"role": "developer", "content": "Be brief."}, user]},
    ):
        row = {"responses_create_params": request, "question": "no", "expected_answer": "025"}
        (nemo,) = read("nemo.jsonl", lines(row))
        assert (nemo.id, pairs([nemo])) == (task.id, pairs([task]))
    for write in (json.dumps, repr):
        (cell,) = read("chat.csv", table(rows=[(write(CHAT), "025")]))
        assert (cell.id, pairs([cell])) == (task.id, pairs([task]))


def test_a_usual_name_in_a_row_of_data_makes_no_header_of_it(read):
    tasks = read("labels.csv", ",text,label\n0,Why?,question\n1,So.,statement\n")
    assert [task.data["label"] for task in tasks] == ["question", "statement"]


def test_naming_the_prompt_settles_what_was_ambiguous(read):
    tasks = read("acts.csv", BAD["acts.csv"][0], prompt_column="text", answer_column="act")
    assert pairs(tasks) == [("Hi", "a"), ("Why?", "question"), ("So", "a")]
    tasks = read("constant.csv", BAD["constant.csv"][0], prompt_column="question")
    assert pairs(tasks) == [("1+1", "2"), ("2+2", "4")]


def test_ids_outlast_sorting_new_rows_and_corrected_answers(read):
    rows = [{"prompt": p, "answer": a} for p, a in ("a1", "b1", "b2", "b2")]
    rows += [{"ID": i, "prompt": p, "answer": "1"} for i, p in ((7, "c"), ("x", "d"), ("x", "e"))]
    tasks = {task.id: task for task in read("ids.jsonl", lines(*rows))}
    assert len(tasks) == len(rows)
    assert tasks["7"].data["prompt"] == "c"
    assert tasks["ca978112ca1bbdca"].data["prompt"] == "a"  # Stored rollouts depend on this.
    again = read("ids.jsonl", lines({"prompt": "z", "answer": "1"}, *reversed(rows)))
    assert {task.id: task for task in again[1:]} == tasks
    assert read("ids.jsonl", lines({"prompt": "a", "answer": "9"}))[0].id == "ca978112ca1bbdca"


def test_an_environment_decides_about_its_rows_and_is_quoted_with_the_line(read):
    class Lenient(Environment):
        @classmethod
        def task_from(cls, task_id, row):
            return Task(task_id, {"text": row["prompt"]}, {"answer": row.get("answer")})

    tasks = read("some.csv", "prompt,answer\na,\nb,1", Lenient)
    assert [task.private["answer"] for task in tasks] == [None, "1"]
    with pytest.raises(GymError, match=r"line 2: .*KeyError.*has answer, frage.*--prompt-column"):
        read("some.csv", "frage,answer\na,1", Lenient)


def test_a_missing_extra_is_named(read, monkeypatch):
    content = parquet(ROWS)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(GymError, match=r"pip install '\.\[data\]'"):
        read("plain.parquet", content)


@pytest.mark.parametrize("path", ["gsm8k/test", "math500/math500", "aime/aime24", "aime/aime25"])
def test_public_sets_load_whole_and_unchanged(path):
    file = shared("data", f"{path}.jsonl")
    rows = [{k.lower(): v for k, v in json.loads(line).items()} for line in file.open()]
    expected = [(row.get("question") or row["problem"], str(row["answer"])) for row in rows]
    assert pairs(read_tasks([File(str(file))], Environment).values()) == expected
