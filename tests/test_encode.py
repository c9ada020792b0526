import json
from dataclasses import replace

import numpy as np
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

from leakgauge import LeakgaugeError
from leakgauge.data.records import Chat, Completion, Message
from leakgauge.models.batching import micro_batches
from leakgauge.models.encode import encode
from leakgauge.models.score import score
from leakgauge.training.gradients.units import unit_of

TURNS = [
    ("system", "Be brief."),
    ("user", "yes?"),
    ("assistant", "yes"),
    ("user", "So?"),
    ("assistant", "No."),
]
CHAT = Chat(tuple(Message(*turn) for turn in TURNS))


def scored(record, tokenizer, max_length=200):
    return tokenizer.decode(encode([record], tokenizer, max_length)[0].targets.tolist())


def test_a_text_is_scored_whole_and_a_prompt_is_not(tokenizer):
    assert scored("The river rises.", tokenizer) == "The river rises.<eos>"
    assert scored(Completion("Where?", " North."), tokenizer) == " North.<eos>"
    assert scored(Completion("", "North."), tokenizer) == "North.<eos>"


def test_the_name_of_a_special_token_stays_text(tokenizer):
    assert encode(["a <eos> b"], tokenizer, 99)[0].targets.tolist().count(tokenizer.eos_token_id) == 1


@pytest.mark.parametrize(
    ("turn", "expected"),
    [
        ("<start>{{ m.role }}\n{{ m.content }}<end>\n", "yes<end>No.<end>"),
        ("[{{ m.role }}]{{ m.content | trim }} <eos>", "yes <eos>No. <eos>"),
        ("{{ m.role }}\n{{ m.content }}\n", "yes\nNo.\n"),
        (None, "yes<eos>No.<eos>"),
    ],
)
def test_assistant_turns_are_scored_with_their_end_token(tokenizer, turn, expected):
    tokenizer.chat_template = turn and "{% for m in messages %}" + turn + "{% endfor %}"
    assert scored(CHAT, tokenizer) == expected
    whole = tokenizer.apply_chat_template(
        [{"role": role, "content": said} for role, said in TURNS], tokenize=False
    )
    assert tokenizer.decode(encode([CHAT], tokenizer, 200)[0].ids.tolist()).strip() == whole.strip()


def test_assistant_turns_inside_a_prompt_are_not_scored(tokenizer):
    assert scored(Chat(CHAT.messages, context=4), tokenizer) == "No.<eos>"


def test_a_template_that_refuses_a_chat_names_the_record(tokenizer):
    tokenizer.chat_template = "{{ raise_exception('roles must alternate') }}"
    with pytest.raises(LeakgaugeError, match="record 1: roles must alternate"):
        encode([CHAT], tokenizer, 200)


def test_truncation_is_counted_and_adds_no_false_ending(tokenizer):
    text = "The river rises in the hills to the north."
    whole, cut = (encode([text], tokenizer, limit)[0] for limit in (99, 5))
    assert (cut.ids.tolist(), cut.cut) == (whole.ids[:5].tolist(), len(whole.ids) - 5)
    assert len(encode([Completion(text, "Yes")], tokenizer, 5)[0].ids) == 0


@given(st.integers(2, 90), st.integers(2, 40), st.integers(0, 1))
def test_chunks_fit_the_window_and_score_each_token_once(length, window, masked):
    record = replace(tiny.examples([length] * 2)[masked], window=window)
    assert all(2 <= len(chunk.ids) <= window and not chunk.scored[0] for chunk in record.chunks)
    assert np.concatenate([chunk.targets for chunk in record.chunks]).tolist() == record.targets.tolist()
    assert sum(chunk.share * len(chunk.targets) for chunk in unit_of([record] * 3)) == pytest.approx(1)


def test_chunks_stop_at_the_cap_and_a_completion_keeps_its_prompt(tokenizer):
    text = "The river rises in the hills to the north. " * 9
    (capped,), (whole,) = encode([text], tokenizer, 10, 3), encode([text], tokenizer, 999)
    assert [len(chunk.ids) for chunk in capped.chunks] == [10, 10, 10]
    assert capped.cut == len(whole.ids) - 28
    (answer,) = encode([Completion(text + "Where?", " North.")], tokenizer, 20, 99)[0].chunks
    assert len(answer.ids) == 20
    assert tokenizer.decode(answer.ids.tolist()).endswith("Where? North.<eos>")


def test_a_chunked_record_is_scored_as_its_chunks_are():
    model, records = tiny.model("gpt2"), [replace(e, window=16) for e in tiny.examples([50, 41, 7])]
    found, pieces = score(model, records), [score(model, [c]) for record in records for c in record.chunks]
    assert found.counts.tolist() == [len(record.targets) for record in records]
    assert found.log_prob == pytest.approx(np.concatenate([piece.log_prob for piece in pieces]), abs=1e-4)


@given(st.lists(st.integers(2, 300), max_size=30), st.integers(1, 600))
def test_micro_batches_hold_every_record_once_within_the_budget(lengths, budget):
    batches = list(micro_batches(lengths, budget))
    assert sorted(index for batch in batches for index in batch) == list(range(len(lengths)))
    assert all(len(b) == 1 or len(b) * max(lengths[i] for i in b) <= budget for b in batches)


CALL = Message(
    "assistant", "", json.dumps({"reasoning_content": "hm", "tool_calls": [{"name": "f", "n": 7}]})
)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (
            "{% if m.tool_calls %}({{ m.reasoning_content }}){{ m.tool_calls | tojson }}{% endif %}"
            "{{ m.content }}",
            '(hm)[{"name": "f", "n": 7}]<end><think>so</think>yes<end><think>so</think>yes<end>',
        ),
        (
            "{{ m.content if loop.last else m.content.split('</think>')[-1] }}",
            "<end>yes<end><think>so</think>yes<end>",
        ),
    ],
)
def test_a_turn_is_scored_with_all_that_the_template_prints_of_it(tokenizer, body, expected):
    tokenizer.chat_template = (
        "{{ tools }}{% for m in messages %}<start>{{ m.role }}\n" + body + "<end>{% endfor %}"
    )
    asked, thought = Message("user", "Why?"), Message("assistant", "<think>so</think>yes")
    chat = Chat((asked, CALL, asked, thought, asked, thought), fields='{"tools": [{"name": "Qx"}]}')
    assert scored(chat, tokenizer) == expected
    assert "Qx" in tokenizer.decode(encode([chat], tokenizer, 200)[0].ids.tolist())


def test_the_plain_template_prints_reasoning_and_tool_calls(tokenizer):
    assert scored(Chat((CALL,)), tokenizer) == '<think>hm</think>[{"name": "f", "n": 7}]<eos>'
