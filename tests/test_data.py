import bz2
import contextlib
import csv
import gzip
import io
import json
import lzma
import tarfile
import tempfile
import zipfile
from collections import Counter
from pathlib import Path

import pandas as pd
import pyarrow
import pytest
import xlsxwriter
from hypothesis import example, given, settings
from hypothesis import strategies as st

from leakgauge import LeakgaugeError
from leakgauge.data import containers
from leakgauge.data.labelled import searchable
from leakgauge.data.read import Hints
from leakgauge.data.records import Chat, Completion, Message
from leakgauge.data.shapes import load_records

TEXTS = ['She said "no", twice; then left.', "Café at 5,\nback by six | maybe", "NA", "007", "=SUM(A1)\tnow"]
ROWS = [{"id": str(index), "text": text} for index, text in enumerate(TEXTS)]
GRID = [["id", "text"], *enumerate(TEXTS)]
TURNS = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
CHAT = (Message("user", "Hi"), Message("assistant", "Hello"))


def delimited(rows=None, **dialect):
    buffer = io.StringIO()
    csv.writer(buffer, **dialect).writerows(rows or [["id", "text"], *(row.values() for row in ROWS)])
    return buffer.getvalue()


def workbook(**sheets):
    buffer = io.BytesIO()
    with xlsxwriter.Workbook(buffer, {"strings_to_formulas": False}) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for index, row in enumerate(rows):
                sheet.write_row(index, 0, row)
    return buffer.getvalue()


def load(name, content, *args):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_records(name, *args)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", delimited()),
        ("a.CSV", delimited(delimiter=";")),
        ("a.csv", "sep=;\n" + delimited(delimiter=";")),
        ("a.tsv", delimited(delimiter="\t")),
        ("a.csv", delimited(quotechar="'", quoting=csv.QUOTE_ALL)),
        ("a.csv", delimited().encode("utf-8-sig")),
        ("a.csv", delimited(delimiter="\t").encode("utf-16")),
        ("a.csv", delimited().replace("id,text", "ID, Text ")),
        ("a.csv", "Ward notes,\n\n" + delimited() + ",\n\n"),
        ("a.csv", "Ward notes\n" + delimited([["text"], *([text] for text in TEXTS)])),
        ("a.jsonl", "\n\n".join(map(json.dumps, ROWS))),
        ("a.json", "\n".join(map(json.dumps, ROWS))),
        ("a.json", json.dumps(ROWS, indent=2)),
        ("a.json", json.dumps({"version": 1, "data": ROWS})),
        ("a.json", json.dumps(TEXTS)),
        ("a.parquet", pd.DataFrame(ROWS).to_parquet()),
        ("a.csv.gz", gzip.compress(delimited(delimiter=";").encode("utf-16"))),
        ("a.JSONL.GZ", gzip.compress("\n".join(map(json.dumps, ROWS)).encode())),
        ("a.xlsx", workbook(Notes=GRID)),
        ("a.xlsx", workbook(Notes=[["Ward notes"], [], ["ID", " Text"], *GRID[1:3], [], *GRID[3:]])),
        ("a.xlsx", workbook(Empty=[], About=[["Exported on Monday"]], Notes=[["", *row] for row in GRID])),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "bytes",
)
def test_every_way_of_saving_gives_the_same_records(name, content):
    assert load(name, content).records == TEXTS


@given(
    st.lists(st.text("ab ,;\t|\"'\né", min_size=1).map(str.strip).filter(bool), min_size=1, max_size=6),
    st.sampled_from(",;\t|"),
    st.booleans(),
)
@example([";", ","], ";", False)
def test_any_text_survives_a_delimited_file(texts, delimiter, with_id):
    rows = [[*["id"] * with_id, "text"], *([*["7"] * with_id, text] for text in texts)]
    with tempfile.TemporaryDirectory() as folder:
        assert load(f"{folder}/a.csv", delimited(rows, delimiter=delimiter)).records == texts


def test_tables_in_memory():
    datasets = pytest.importorskip("datasets")
    frame = pd.DataFrame([*ROWS, {"id": "9"}])
    for source in (ROWS, TEXTS, frame, frame["text"], datasets.Dataset.from_list(ROWS)):
        assert load_records(source).records == TEXTS


def test_two_sheets_of_records_need_a_choice():
    content = workbook(East=GRID[:3], West=[GRID[0], *GRID[3:]])
    with pytest.raises(LeakgaugeError, match=r"--sheet.*'East', 'West'"):
        load("a.xlsx", content)
    assert load("a.xlsx", content, (), Hints(sheet="west")).records == TEXTS[2:]


@pytest.mark.parametrize("name", ["a.csv", "a.xlsx"])
def test_a_missing_header_is_named_and_then_no_record_is_lost(name):
    rows = [[1, "He slept well all night."], [2, "She ate a good lunch."]]
    content = delimited(rows) if name == "a.csv" else workbook(Notes=rows)
    with pytest.raises(LeakgaugeError, match="--no-header"):
        load(name, content)
    data = load(name, content, (), Hints(header=False), "1")
    assert (data.users, data.records) == (["1", "2"], [row[1] for row in rows])


def test_a_folder_has_one_record_a_file_and_one_user_a_subfolder():
    for index, text in enumerate(TEXTS):
        Path(f"notes/P{index // 2}").mkdir(parents=True, exist_ok=True)
        Path(f"notes/P{index // 2}/{index}.TXT").write_text(text, "utf-16" if index % 2 else "utf-8")
    Path("notes/scan.pdf").touch()
    data = load_records("notes", user="folder")
    assert (data.records, data.users) == (TEXTS, ["P0", "P0", "P1", "P1", "P2"])
    assert "Skipped 1 file" in data.notes[0]
    Path("notes/P2/5.txt").write_text("Café au lait", "cp1252")
    with pytest.raises(LeakgaugeError, match=r"5.txt: line 1.*--encoding"):
        load_records("notes")


def test_sharegpt_and_alpaca_are_chats():
    turns = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]
    for row in (
        {"id": 1, "conversations": turns},
        {"instruction": "Hi", "input": "", "output": "Hello"},
        {"Instruction": "Hi", "Output": "Hello"},
    ):
        assert load("a.json", json.dumps([row])).records == [Chat(CHAT)]
    (chat,) = load_records([{"instruction": "Sum up", "input": "A note", "output": "Fine"}]).records
    assert [message.content for message in chat.messages] == ["Sum up\n\nA note", "Fine"]


def test_an_archive_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(containers, "MAX_UNPACKED", 1000)
    assert len(load("a.txt.gz", gzip.compress(b"a\n" * 500)).records) == 500
    with pytest.raises(LeakgaugeError, match="limit"):
        load("a.txt.gz", gzip.compress(b"a\n" * 501))


def test_plain_text_has_one_record_a_line():
    assert load("a.txt", "one, two\r\n\r\nthree\u2028four\n").records == ["one, two", "three\u2028four"]


def test_a_single_column_needs_no_quotes_around_commas():
    assert load("a.csv", "text\none, two\nthree, four\n").records == ["one, two", "three, four"]


def test_unquoted_tsv_keeps_its_quotes():
    assert load("a.tsv", 'id\ttext\n1\t"No" she said\n2\tfine\n').records == ['"No" she said', "fine"]


def test_a_windows_encoding_is_named_and_then_read():
    content = delimited().encode("cp1252")
    with pytest.raises(LeakgaugeError, match="--encoding"):
        load("a.csv", content)
    assert load("a.csv", content, (), Hints("cp1252")).records == TEXTS


def test_the_three_shapes():
    assert load_records([{"Prompt": "Q:", "completion": " A"}]).records == [Completion("Q:", " A")]
    assert load_records([{"q": "Q", "a": "A"}], ("q", "a")).records == [Completion("Q", "A")]
    assert load_records([{"messages": TURNS}]).records == [Chat(CHAT)]
    assert load_records([{"prompt": TURNS[:1], "completion": TURNS[1:]}]).records == [Chat(CHAT, 1)]
    assert load("a.csv", delimited([["messages"], [json.dumps(TURNS)]])).records == [Chat(CHAT)]
    assert load("a.parquet", pd.DataFrame([{"messages": TURNS}]).to_parquet()).records == [Chat(CHAT)]


def test_the_only_prose_column_is_found_and_skipped_rows_are_reported():
    data = load("a.csv", "Export\nid,ward,note\n1,East wing,slept well all night\n2,West,\n")
    assert (data.records, data.columns) == (["slept well all night"], ("note",))
    assert [note[:13] for note in data.notes] == ["Skipped 1 row"] * 2


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "", "no records"),
        ("a.csv", "id,text\n", "no records"),
        ("a.csv", "id,text\n1, \n", "blank"),
        ("a.csv", "a,b\none two three four,five six seven eight\n", "'a', 'b'.*--text"),
        ("a.csv", "text,Text\na,b\n", "more than one column"),
        ("a.csv", "id,text\n1,fine\n2,one, two\n3,fine\n", "line 3 has 3 cells"),
        ("a.csv", 'id,text\n1,"never closed\n2,fine\n', "line 2.*quote"),
        ("a.csv", 'text\n"never closed\nfine\n', "line 2.*quote"),
        ("a.csv", "1,He slept well all night.\n2,She ate a good lunch.\n", "header"),
        ("a.jsonl", '{"text": "a"}\n{"text": \n', "line 2"),
        ("a.jsonl", '{"text": "a"}\n{"body": "b"}\n', "line 2: there is no 'text'"),
        ("a.jsonl", '{"text": "a"}\n{"text": 5}\n', "line 2.*not int"),
        ("a.jsonl", '{"text": "\\ud800"}', "half of a Unicode"),
        ("a.jsonl", '{"messages": [{"role": "bot", "content": "a"}]}', "role 'bot'"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": "a"}]}', "no assistant turn"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b", "c": ' + "[" * 64 + "]" * 64 + "}", "line 2.*64 levels"),
        ("a.json", "[1, 2]", "record 1"),
        ("a.json", '[{"instruction": "a", "output": "b", "history": [["c", "d"]]}]', "record 1.*history"),
        ("a.xlsx", "text", "not a readable workbook"),
        ("a.xlsx", workbook(Notes=[["messages"], [], ["a"]]), "row 3"),
        ("a.csv.gz", gzip.compress(delimited().encode())[:-9], "not a whole gzip"),
        ("a.txt", "a" * 1_000_001, "longer than the limit"),
        ("a.parquet", "text", "Parquet"),
        ("a.docx", "text", "unknown file type"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "bytes",
)
def test_bad_files_name_the_cause(name, content, cause):
    with pytest.raises(LeakgaugeError, match=cause):
        load(name, content)


IDS = ["007", "7", "NA", "7", "null"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", delimited([["Who", "text"], *zip(IDS, TEXTS, strict=True)])),
        ("a.csv", "Ward\n" + delimited([[" WHO", "text"], *zip([f" {i}" for i in IDS], TEXTS, strict=True)])),
        (
            "a.json",
            json.dumps(
                [{"who": i, "text": t} for i, t in zip(["007", 7, "NA", 7.0, "null"], TEXTS, strict=True)]
            ),
        ),
        ("a.parquet", pd.DataFrame({"who": IDS, "text": TEXTS}).to_parquet()),
    ],
    ids=lambda value: str(value)[:20],
)
def test_user_ids_are_text(name, content):
    assert load(name, content, (), Hints(), "who").users == IDS


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ([{"who": "a", "text": "x"}, {"who": " ", "text": "y"}], "record 2: the user id in 'who' is blank"),
        ([{"who": None, "text": "x"}], "record 1.*blank"),
        (pd.DataFrame({"who": [1, None], "text": ["x", "y"]}), "record 2.*blank"),
        ([{"who": "a", "text": "x"}, {"text": "y"}], "record 2: there is no 'who'"),
        ([{"who": ["a", "b"], "text": "x"}], "not list"),
        ([{"who": "a", "Who": "b", "text": "x"}], "more than one"),
    ],
)
def test_a_bad_user_id_names_its_row(source, cause):
    with pytest.raises(LeakgaugeError, match=cause):
        load_records(source, user="who")


def test_a_column_of_classes_is_not_taken_for_the_text_that_is_missing():
    with pytest.raises(LeakgaugeError, match="cannot tell which column"):
        load("a.csv", "who,label\nAnn,yes\nBo,no\n", (), Hints(), "who")


def test_a_notes_column_is_found_among_many_short_records():
    rows = [{"id": str(index), "note": "ok" if index else "he slept all night"} for index in range(9)]
    assert load_records(rows).columns == ("note",)


def test_users_stay_with_their_records_past_blank_rows():
    data = load("a.csv", "who,note\nAnn,\n,\nann,slept\nAnn,ate\n", (), Hints(), "who")
    assert (data.users, data.records) == (["ann", "Ann"], ["slept", "ate"])
    assert data.people == ["ann", "ann"]
    assert "count as that user" in data.notes[-1]
    with pytest.raises(LeakgaugeError, match=r"line 3.*blank"):
        load("a.csv", "who,note\nAnn,slept\n,ate\n", (), Hints(), "who")


@pytest.mark.parametrize(
    ("name", "value", "stops"),
    [
        *(
            (name, "{}", True)
            for name in ("user", "Patient ID", "authorId", "SUBJECT_ID", "MRN", "chat_id", "Nr")
        ),
        ("Absender", "a{}@example.org", True),
        ("Fall", "K-10{}", True),
        ("tag", "K-10{}", True),
        ("Absender", "Ann Le{}e", True),
        ("Gewicht", "7{}.5", False),
        *((name, "{}", False) for name in ("age", "patient_age", "user_rating", "label_id")),
        ("date", "2020-01-{}", False),
        ("time", "2020-01-01-10-30-{}", False),
        ("user", "what is the dose for case {}", False),
    ],
)
def test_a_column_of_repeated_ids_is_noticed(name, value, stops):
    repeated, unique = ([{name: value.format(i % n), "text": "a"} for i in range(40)] for n in (20, 40))
    assert load_records(repeated).person_column == (name if stops else None)
    assert load_records(unique).person_column is None


@pytest.mark.parametrize("title", ["", "Ward 3\n"])
def test_semicolons_win_although_every_text_has_one_comma(title):
    Path("a.csv").write_text(title + "Name;Note\nA;Has gout, lives in town\nB;Has asthma, lives by the sea\n")
    assert load_records("a.csv").records == ["Has gout, lives in town", "Has asthma, lives by the sea"]


FRAME = pd.DataFrame(ROWS)


def zipped(**files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def tarred(name, content):
    buffer, entry = io.BytesIO(), tarfile.TarInfo(name)
    entry.size = len(content)
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        archive.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()


def r_table(separator, quote):
    rows = [("id", "text"), *((str(n + 1), *row.values()) for n, row in enumerate(ROWS))]
    return "".join(separator.join('"' + c.replace('"', quote) + '"' for c in row) + "\n" for row in rows)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.zip", zipped(**{"export/a.csv": delimited(), "__MACOSX/._a.csv": "x", "export/README.md": "x"})),
        ("a.zip", zipped(**{f"{index}.md": text for index, text in enumerate(TEXTS)})),
        ("a.tgz", tarred("a.csv", delimited().encode())),
        ("a.csv.bz2", bz2.compress(delimited().encode())),
        ("a.csv.xz", lzma.compress(delimited().encode())),
        ("a.csv.zst", pyarrow.compress(delimited().encode(), "zstd", asbytes=True)),
        *(("a.json", FRAME.to_json(orient=way)) for way in ("columns", "index", "split", "table")),
        ("a.json", json.dumps(FRAME.to_dict("list"))),
        ("a.csv", r_table(",", '""')),
        ("a.tsv", r_table("\t", '\\"')),
        ("a.txt", r_table(" ", '\\"')),
        ("a.txt", delimited(delimiter="\t").encode("utf-16")),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "bytes",
)
def test_the_usual_containers_give_the_same_records(name, content):
    assert load(name, content).records == TEXTS


def test_shards_are_joined_and_splits_are_not():
    datasets = pytest.importorskip("datasets")
    whole = datasets.Dataset.from_list(ROWS)
    whole.save_to_disk("saved", num_shards=2)
    datasets.load_from_disk("saved").map(lambda row: {"text": "cached"})
    assert load_records("saved").records == TEXTS
    datasets.DatasetDict(train=whole, test=whole).save_to_disk("splits")
    with pytest.raises(LeakgaugeError, match="several tables or splits"):
        load_records("splits")
    Path("parts/patient=7").mkdir(parents=True)
    FRAME.to_parquet("parts/patient=7/part-0.parquet")
    assert load_records("parts").person_column == "patient"


def test_a_hidden_sheet_is_read_only_by_its_name():
    with xlsxwriter.Workbook("a.xlsx") as book:
        hidden, shown = book.add_worksheet("Old"), book.add_worksheet("New")
        hidden.write_column(0, 0, ["text", "a draft"])
        shown.write_column(0, 0, ["note", "the note"])
        shown.activate()
        hidden.hide()
    assert load_records("a.xlsx").records == ["the note"]
    assert load_records("a.xlsx", hints=Hints(sheet="old")).records == ["a draft"]


@pytest.mark.parametrize(
    "spellings",
    [
        ("1001", "1001.0", "001001", "1,001", "1001,00", "1.001e+3", "\uff11001", "'1001"),
        ("Zo\u00eb K", "ZOE\u0308  k", "zo\u00eb\u00a0k\u200b"),
        ("K-17", "k\u201317", "\ufeffK-17"),
    ],
)
def test_spellings_of_one_id_are_one_person(spellings):
    others = ["1001.5", "10010", "K-170", "Zoe K"]
    people = load_records([{"who": who, "text": "a"} for who in (*spellings, *others)], user="who").people
    assert (len(set(people[: len(spellings)])), len(set(people))) == (1, 5)


def test_ids_in_nested_fields_an_index_or_a_text_file_are_noticed_and_can_be_named():
    rows = [{"text": f"note {i}", "meta": {"from": {"author": f"A{i % 3}"}}} for i in range(9)]
    assert load_records(rows).person_column == "meta.from.author"
    assert len(set(load_records(rows, user="meta.from.author").people)) == 3
    frame = pd.DataFrame({"patient": ["a", "a"], "text": ["x", "y"]}).set_index("patient")
    assert load_records(frame).person_column == load_records(frame["text"]).person_column == "patient"
    assert load_records(pd.concat([pd.DataFrame({"text": list("abcdefghijkl")})] * 2)).person_column is None
    assert (
        load("a.txt", "Patient\tNote\na\tslept well all night\na\tate a good lunch\n").person_column
        == "Patient"
    )
    with pytest.raises(LeakgaugeError, match="hold tabs"):
        load("a.txt", "a\tslept\na\tate\n")
    assert len(load("a.txt", "a\tslept\na\tate\n", ("text",)).records) == 2


CELLS = [
    "text",
    "note",
    "a",
    'he said "no" to it',
    '"No" was all she said',
    '"so it was, and is"',
    'five feet ten"',
    '"an open quote here',
    "one, two, three and four",
    "one; two three four",
    "he slept all night",
]


def records_or_none(lines, suffix):
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(LeakgaugeError):
        return Counter(load(f"{folder}/a{suffix}", "\n".join(lines) + "\n").records)
    return None


@settings(max_examples=1500)
@given(
    st.data(),
    st.sampled_from([["ward", "text"], ["ward", "note"], ["text"], ["note"]]),
    st.sampled_from(",;\t"),
    st.booleans(),
)
def test_one_added_row_is_refused_or_leaves_the_other_records_as_they_were(data, header, separator, quoted):
    cells = st.sampled_from(CELLS)
    rows = [["b", cell][-len(header) :] for cell in data.draw(st.lists(cells, min_size=1, max_size=5))]
    lines = [
        delimited([row], delimiter=separator).strip() if quoted else separator.join(row)
        for row in (header, *rows)
    ]
    added = data.draw(st.sampled_from(",;\t")).join(data.draw(st.lists(cells, min_size=1, max_size=2)))
    place, suffix = data.draw(st.integers(1, len(lines))), ".tsv" if separator == "\t" else ".csv"
    before, after = (
        records_or_none(each, suffix) for each in (lines, [*lines[:place], added, *lines[place:]])
    )
    if before and after:
        assert not before - after
        assert (after - before).total() <= 1


def test_other_fields_of_a_message_are_kept_and_change_no_digest_in_the_ledger():
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {"q": "Zyx"}}}]}
    parts = {"role": "user", "content": [{"type": "text", "text": "H"}, {"type": "text", "text": "i"}]}
    data = load_records([{"messages": [parts, call]}, {"messages": [TURNS[0], call | {"tool_calls": None}]}])
    assert data.records[1].messages == (CHAT[0], Message("assistant", ""))
    assert "Zyx" in searchable(data.records[0])
    assert len(set(data.record_digests)) == 1 != len(set(data.row_digests))
    with pytest.raises(LeakgaugeError, match="part of type 'image'"):
        load_records([{"messages": [{"role": "assistant", "content": [{"type": "image"}]}]}])
