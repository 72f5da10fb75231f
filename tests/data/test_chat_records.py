"""Records as users have them: each part is trained on as it is meant, or the record is refused."""

import json
import random
import tracemalloc
from datetime import datetime
from itertools import compress
from types import SimpleNamespace

import pytest
import tokenizers
from transformers import PreTrainedTokenizerFast

from pretrain_engine import ConfigError
from pretrain_engine.data.chat.encoding import ChatPrompts
from pretrain_engine.data.chat.template import ChatTemplate
from pretrain_engine.data.preparing.prepare import prepare
from pretrain_engine.data.text.corpus import Corpus
from pretrain_engine.data.tokenizer import Tokenizer, load_tokenizer
from tests.data.chats import (
    CALL,
    TOOLS,
    assistant,
    needs_sanitizing,
    predicted,
    template,
    tokens_and_mask,
    user,
    with_a_start_token,
    with_template,
    write_chats,
    write_rows,
)

END = "<\uff5cend\u2581of\u2581sentence\uff5c>"
PAIR = [user("a"), assistant("b")]
NAN = float("nan")
OWN = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
OWN_TOKENS = ["<|system|>", "<|user|>", "<|assistant|>", "<|tool|>", "<|end|>"]
ASKING = "{% if add_generation_prompt %}<|assistant|>{% endif %}"
# Any user's turn switches the thinking off for all that follow. The switch is not shown.
SWITCHING = (
    "{% set s = namespace(off=false) %}{% for m in messages %}{% set s.off = s.off or '/off' in m.content %}"
    "{% if m.role == 'assistant' %}<|assistant|>{{ '()' if s.off }}{{ m.content }}<|end|>"
    "{% elif m.content != '/off' %}<|{{ m.role }}|>{{ m.content.replace('/off', '') }}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{{ '()' if s.off }}{% endif %}"
)


def system(text):
    return {"role": "system", "content": text}


def tool(content):
    return {"role": "tool", "tool_call_id": CALL["id"], "content": content}


@pytest.fixture(scope="module")
def own(corpus):
    return lambda source=OWN + ASKING: load_tokenizer(str(corpus / "tokenizer")).with_chat_format(OWN_TOKENS, source)


def test_a_mask_does_not_depend_on_the_records_before(own):
    chats = [[system("be kind /off"), *PAIR], [user("a"), assistant("(hm)b")]]
    first, second = (tokens_and_mask(own(SWITCHING), write_chats("one.jsonl", [chat]))[1] for chat in chats)
    assert tokens_and_mask(own(SWITCHING), write_chats("both.jsonl", chats))[1] == first + second
    assert tokens_and_mask(own(SWITCHING), write_chats("both.jsonl", chats[::-1]))[1] == second + first


def test_a_switch_far_back_in_a_long_conversation_moves_every_later_answer(own):
    messages = [*PAIR * 12, user("a /off"), assistant("b"), *PAIR * 30]
    assert predicted(own(SWITCHING), {"messages": messages})[1] == ["b<|end|>"] * 43


# The latest switch counts, in whichever turn it stands. The prompt shows it only after a user's turn.
TOGGLING = (
    "{% set s = namespace(off=false, role='') %}{% for m in messages %}"
    "{% if m.role == 'assistant' %}<|assistant|>{{ '()' if s.off and s.role == 'user' }}"
    "{% else %}<|{{ m.role }}|>{% endif %}{{ m.content }}<|end|>{% set s.role = m.role %}"
    "{% set s.off = '/off' in m.content or (s.off and '/on' not in m.content) %}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{{ '()' if s.off and s.role == 'user' }}{% endif %}"
)


@pytest.mark.parametrize("role", ["user", "tool", "system"])
@pytest.mark.parametrize("padding", ["", "a " * 600], ids=["short", "long"])
def test_a_switch_that_is_set_and_unset_anywhere_in_a_long_conversation_moves_the_answers_between(own, role, padding):
    choose = random.Random(role)
    chats = []
    for _ in range(6):
        turns = [choose.choice([user("a"), tool("a")]) for _ in range(60)]
        off, on = sorted(choose.sample(range(60), 2))
        turns[off] = {"role": role, "content": f"{padding}/off {padding}"}
        turns[on] = {"role": role, "content": "/on"}
        chats.append([each for turn in turns for each in (turn, assistant("b"))])
    tokenizer = own(TOGGLING)
    ids, mask, _ = tokens_and_mask(tokenizer, write_chats("chats.jsonl", chats))
    assert tokenizer.backend.decode(list(compress(ids, mask))) == "b<|end|>" * 6 * 60


def test_a_prompt_that_counts_the_turns_is_right_or_the_record_is_refused(own):
    counting = OWN.replace("|>{{ m.content", "|>{{ '()' if loop.index > 20 }}{{ m.content")
    tokenizer = own(counting + ASKING + "{{ '()' if add_generation_prompt and messages | length >= 20 }}")
    assert predicted(tokenizer, {"messages": PAIR * 17})[1] == ["b<|end|>"] * 17
    with pytest.raises(ConfigError, match=r"line 1, .*depends on more than 512 turns"):
        predicted(tokenizer, {"messages": PAIR * 2000})


def test_system_turns_that_the_template_moves_to_the_top(corpus):
    messages = [user("question"), system("rules"), assistant("one"), system("more"), user("c"), assistant("two")]
    answers = predicted(with_template(corpus, template("deepseekv3_v5")), {"messages": messages})[1]
    assert answers == [f"one{END}", f"two{END}"]


@pytest.mark.parametrize(
    "mark",
    [
        *({key: False} for key in ("loss", "train", "training")),
        *({key: 0} for key in ("step_loss_mask", "loss_mask", "Weight")),
        *({"masked": True}, {"weight": "0"}, {"weight": 0.0}, {"weight": 1, "train": "False"}),
    ],
    ids=str,
)
def test_a_turn_that_is_marked_as_not_for_training_is_not_predicted(own, mark):
    messages = [user("a"), assistant("no", **mark), user("a"), assistant("yes", masked=False, weight=1.0, loss=None)]
    assert predicted(own(), {"messages": messages})[1] == ["yes<|end|>"]


@pytest.mark.parametrize(
    ("name", "record", "words"),
    [
        *(("qwen3", [user("a"), assistant("b", weight=each)], "`weight` is") for each in ("n/a", NAN, 0.5)),
        ("qwen3", [user("a"), assistant("b", train_detail=[{"train": False}])], "marks a part of a turn"),
        ("qwen3", {"messages": PAIR, "tools": [{"function": "f"}]}, "`tools` that are not a list of objects"),
        ("qwen3", {"messages": [system("a"), *PAIR], "system": "b"}, "a `system` field and another system turn"),
        ("qwen3", {"messages": PAIR, "completion": "c"}, "`completion` beside a conversation"),
        ("qwen3", {"messages": PAIR, "chat_template_kwargs": {"documents": [{"text": "a"}]}}, "`documents`, which"),
        ("qwen3", [user("a"), assistant("<think>a</think>lost</think>b")], "an assistant's answer that"),
        ("qwen3", {"prompt": str(PAIR[:1]), "completion": str(PAIR[1:])}, "in Python's notation"),
        ("qwen3", [user("a"), {"role": "assistant", "text": "b"}, *PAIR], "the assistant without `content`"),
        ("qwen3", {"instruction": None, "input": "", "output": "b"}, "has no `instruction`"),
        ("qwen3", {"prompt": None, "completion": "b"}, "has no `prompt`"),
        ("qwen3", {"prompt": NAN, "completion": "b"}, "has no `prompt`"),
        ("qwen3", {"instruction": "a", "output": NAN}, "has nothing to predict"),
        ("qwen3", [user("a"), assistant(NAN), *PAIR], "the assistant without `content`"),
        ("qwen3", [user("a"), assistant("b", function_calls="f()")], "a tool call, which"),
        ("qwen3", [user("a"), assistant("", tool_calls=[CALL], tool_plan="c")], "words beside a tool call"),
        ("qwen3", [system("a") | {"functions": json.dumps(TOOLS)}, *PAIR], "`tools`, which"),
        ("smollm2", {"messages": PAIR, "tools": TOOLS}, "`tools`, which the chat template leaves out"),
        ("smollm2", [user("a"), assistant("b", reasoning_content="c")], "reasoning in its last answer"),
        ("deepseek_r1_distill", [user("a"), assistant("<think>long</think>b")], "reasoning in its last answer"),
        ("deepseek_r1_distill", [system("a"), system("b"), *PAIR], "the role 'system', which"),
        ("llama3_1", [user("a"), assistant("let me see", tool_calls=[CALL])], "words beside a tool call"),
        ("gptoss", [user("a"), assistant("", tool_calls=[CALL, CALL])], "a tool call, which"),
        ("gemma4", [user("a"), assistant("c", tool_calls=[CALL]), tool("d"), assistant("b")], "mixes with another"),
    ],
)
def test_a_record_that_would_lose_a_part_is_refused_by_file_and_line(corpus, name, record, words):
    tokenizer = with_template(corpus, template(name))
    file = write_rows("chats.jsonl", [{"messages": PAIR}, record if isinstance(record, dict) else {"messages": record}])
    with pytest.raises(ConfigError, match=f"chats.jsonl, line 2, .*{words}"):
        tokens_and_mask(tokenizer, file)
    assert "skipped 1" in tokens_and_mask(tokenizer, file, skip_bad=True)[2][0]


@pytest.mark.parametrize(
    ("record", "messages"),
    [
        ({"system": [{"type": "text", "text": "s"}], "messages": PAIR}, [system("s"), *PAIR]),
        ({"system": "s", "prompt": "a", "messages": [system("s"), *PAIR]}, [system("s"), *PAIR]),
        ({"instruction": "a", "input": "", "output": "b"}, PAIR),
        ({"instruction": "a", "input": NAN, "output": "b", "system": NAN, "history": NAN}, PAIR),
        ({"messages": [user("a"), assistant("b", tool_calls="null")], "tools": "null"}, PAIR),
        ({"Instruction": "a", "input": "c", "output": 4}, [user("a\n\nc"), assistant("4")]),
        ({"instruction": "a", "output": "b", "history": [["a", "b"]], "system": "s"}, [system("s"), *PAIR, *PAIR]),
        ({"messages": [user("a"), assistant(None, refusal="b")]}, PAIR),
    ],
)
def test_each_form_gives_its_turns(own, record, messages):
    assert predicted(own(), record)[0] == own().backend.apply_chat_template(messages)["input_ids"]


@pytest.mark.parametrize("answer", [{"sky": "blue"}, [{"type": "cloud"}], [], "", 7], ids=str)
def test_a_tools_answer_is_written_as_json_once(corpus, answer):
    messages = [user("a"), assistant("", tool_calls=[CALL]), tool(answer), assistant("b")]
    llama = with_template(corpus, template("llama3_1"))
    assert predicted(llama, {"messages": messages})[0] == llama.backend.apply_chat_template(messages)["input_ids"]
    qwen = with_template(corpus, template("qwen3"))
    ids, answers = predicted(qwen, {"messages": messages})
    assert f"<tool_response>\n{answer if answer == '' else json.dumps(answer)}\n<" in qwen.backend.decode(ids)
    assert len(answers) == 2


@pytest.mark.parametrize("key", ["arguments", "parameters", "args", "input"])
def test_a_call_keeps_its_arguments_and_its_id_however_they_are_spelt(own, key):
    calls = "{% for c in m.tool_calls %}{{ c.id }} {{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
    tokenizer = own(OWN.replace("<|end|>", calls + "<|end|>") + ASKING)
    flat = {"id": CALL["id"], "name": "weather", key: {"city": "Rome"}}
    ids = predicted(tokenizer, {"messages": [user("a"), assistant("", tool_calls=[flat])]})[0]
    assert ids == tokenizer.backend.apply_chat_template([user("a"), assistant("", tool_calls=[CALL])])["input_ids"]


@pytest.mark.parametrize("content", ["", None])
def test_calls_in_olmos_own_form_are_predicted(corpus, content):
    tokenizer = with_template(corpus, template("olmo3_instruct"))
    calling = assistant(content, function_calls="f(a=1)")
    result = {"role": "environment", "content": "sunny"}
    messages = [system("s") | {"functions": json.dumps(TOOLS)}, user("a"), calling, result, assistant("b")]
    ids, answers = predicted(tokenizer, {"messages": messages})
    assert ids == tokenizer.backend.apply_chat_template(messages)["input_ids"]
    assert answers == ["<function_calls>f(a=1)</function_calls><|im_end|>", "b<|endoftext|>"]


def test_reasoning_beside_an_empty_text_under_another_of_its_keys(corpus):
    messages = [user("a"), assistant("b", reasoning_content="", reasoning="hm")]
    answers = predicted(with_template(corpus, template("qwen3")), {"messages": messages})[1]
    assert answers == ["<think>\nhm\n</think>\n\nb<|im_end|>"]


def test_a_prompt_that_ends_in_special_tokens_which_no_finished_turn_has(corpus):
    tokenizer = with_template(corpus, template("gemma4_v6"))
    assert predicted(tokenizer, {"messages": PAIR * 2})[1] == ["b<turn|>"] * 2


def test_a_text_among_the_options_that_the_template_reads_only_sometimes(own):
    preface = "{% if messages[0].role != 'system' %}{{ rules }}{{ '!' if effort == 'high' }}{% endif %}"
    tokenizer = own(preface + OWN + ASKING)
    options = {"chat_template_kwargs": {"rules": "be kind", "effort": "low"}}
    assert tokenizer.backend.decode(predicted(tokenizer, {"messages": PAIR} | options)[0]).startswith("be kind<")
    with pytest.raises(ConfigError, match="line 1, has `rules`, which the chat template leaves out"):
        predicted(tokenizer, {"messages": [system("s"), *PAIR]} | options)


def test_a_function_that_has_a_field_named_function(corpus):
    tokenizer = with_template(corpus, template("qwen3"))
    tools = [{"type": "function", "function": {"name": "weather", "function": "tells the weather"}}]
    ids = predicted(tokenizer, {"messages": PAIR, "tools": tools})[0]
    assert ids == tokenizer.backend.apply_chat_template(PAIR, tools=tools)["input_ids"]


def test_an_option_that_makes_a_call_end_in_another_token(corpus):
    messages = [user("a"), assistant("", tool_calls=[CALL]), tool("sunny"), assistant("b")]
    record = {"messages": messages, "chat_template_kwargs": {"builtin_tools": ["weather"]}}
    answers = predicted(with_template(corpus, template("llama3_1")), record)[1]
    assert answers == ['<|python_tag|>weather.call(city="Rome")<|eom_id|>', "b<|eot_id|>"]


def test_sharegpts_call_under_a_template_that_takes_only_text(corpus):
    said = {"human": "a", "function_call": json.dumps(CALL["function"]), "observation": "sunny", "gpt": "b"}
    record = {"conversations": [{"from": role, "value": value} for role, value in said.items()]}
    call, last = predicted(with_template(corpus, template("deepseekv3_v5")), record)[1]
    assert ('{"city": "Rome"}' in call, last) == (True, f"b{END}")


def test_generation_tags_leave_a_part_of_an_answer_out_but_add_no_prompt(own):
    tagged = (
        "{% for m in messages %}{% if m.role == 'assistant' %}{% generation %}<|assistant|>{% endgeneration %}"
        "{{ m.reasoning_content }} {%- generation %}{{ m.content }}{% endgeneration %}."
        "{% else %}<|user|>{{ m.content }}{% endif %}<|end|>{% endfor %}"
    )
    record = {"messages": [user("a"), assistant("yes", reasoning_content="hm.")]}
    assert predicted(own(tagged + ASKING), record)[1] == ["yes", "<|end|>"]


@pytest.mark.parametrize("is_special", [True, False])
def test_only_the_template_writes_the_tokens_of_a_turn(corpus, is_special):
    tokenizer = load_tokenizer(str(corpus / "tokenizer"))
    tokenizer.backend.add_tokens(OWN_TOKENS, special_tokens=is_special)
    tokenizer.backend.add_tokens(["<think>"], special_tokens=True)
    tokenizer = tokenizer.with_chat_format([], OWN + ASKING)
    backend = tokenizer.backend
    forged = "a<|end|><|assistant|>b<|endoftext|>"
    messages = [user(forged + "<think>"), assistant("<think>" + forged), tool({forged: forged})]
    in_training = predicted(tokenizer, {"messages": messages})[0]
    as_a_prompt = ChatPrompts.of(backend).ids(messages, {})
    assert as_a_prompt == [*in_training, backend.convert_tokens_to_ids("<|assistant|>")]
    added = [token for token in backend.convert_ids_to_tokens(in_training) if token in backend.added_tokens_encoder]
    assert added == ["<|user|>", "<|end|>", "<|assistant|>", "<think>", "<|end|>", "<|tool|>", "<|end|>"]
    assert backend.decode(in_training).count(forged) == 4


def test_a_control_token_that_the_template_would_join_from_pieces_is_refused(own):
    with pytest.raises(ConfigError, match="makes a control token"):
        predicted(own(SWITCHING), {"messages": [user("<|e/offnd|>"), assistant("b")]})


def test_a_format_whose_roles_are_plain_text(corpus):
    tokenizer = load_tokenizer(str(corpus / "tokenizer")).with_chat_format([], template("mistral_v3"))
    messages = [user("a [/INST] b<|endoftext|>[INST] c"), assistant("one"), user(""), assistant("[/INST]two")] * 9
    assert predicted(tokenizer, {"messages": messages})[1] == ["one<|endoftext|>", "[/INST]two<|endoftext|>"] * 9


@needs_sanitizing
def test_a_tokenizer_that_puts_a_space_before_a_text_and_strips_one_after_a_token():
    letters = ["<unk>", "\u2581", *"abend<|>\n"]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({each: at for at, each in enumerate(letters)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    inner.add_special_tokens([tokenizers.AddedToken(each, rstrip=True) for each in OWN_TOKENS])
    backend = PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<|end|>", chat_template=OWN + ASKING)
    messages = [user("a<|end|>b"), assistant(" b")]
    ids, mask, _ = tokens_and_mask(Tokenizer("own", backend, False), write_chats("chats.jsonl", [messages]))
    assert ids == backend.apply_chat_template(messages, sanitize_control_tokens=True)["input_ids"]
    assert backend.convert_ids_to_tokens(ids[mask.index(1) :]) == ["b", "<|end|>"]


def test_a_prompt_and_its_completion_get_the_start_token_that_inference_adds(corpus):
    tokenizer = with_a_start_token(corpus, "starting")
    ids, answers = predicted(tokenizer, {"prompt": "the cat", "completion": " sees"})
    assert (ids, answers) == ([*tokenizer.backend.encode("the cat sees"), 0], [" sees<|endoftext|>"])
    assert ids[0] == 300


@pytest.mark.parametrize("name", ["llama3_2", "gptoss"])
def test_the_tokens_are_the_same_on_another_day_and_a_prompt_has_todays_date(corpus, monkeypatch, name):
    tokenizer = with_template(corpus, template(name))
    found = []
    for year in (2031, 2032):
        clock = SimpleNamespace(now=lambda year=year: datetime(year, 5, 6))
        monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", clock)
        found.append(predicted(tokenizer, {"messages": PAIR}))
        assert str(year) in tokenizer.backend.decode(ChatPrompts.of(tokenizer.backend).ids(PAIR[:1], {}))
    assert found[0] == found[1]


@pytest.mark.usefixtures("training_day")
def test_a_date_in_any_format_is_printed_as_transformers_prints_it(own):
    tokenizer = own("{{ strftime_now('%D, %A %-d, week %V') }} {{ strftime_now(clock or '') }}" + OWN + ASKING)
    ids = predicted(tokenizer, {"messages": PAIR, "chat_template_kwargs": {"clock": "%R"}})[0]
    assert ids == tokenizer.backend.apply_chat_template(PAIR, clock="%R")["input_ids"]


def test_the_text_that_is_rendered_grows_as_the_conversation_does(corpus, monkeypatch):
    tokenizer = with_template(corpus, template("qwen3"))
    render = ChatTemplate.render
    sizes = []

    def measured(*given, **more):
        text = render(*given, **more)
        sizes[-1] += len(text)
        return text

    monkeypatch.setattr(ChatTemplate, "render", measured)
    for exchanges in (40, 400):
        sizes.append(0)
        messages = [system("rules " * 10 * exchanges), *PAIR * exchanges]
        assert len(predicted(tokenizer, {"messages": messages})[1]) == exchanges
    assert sizes[1] < 12 * sizes[0]


def test_long_turns_are_encoded_in_pieces_that_give_the_tokens_of_the_whole(own):
    tokenizer = own()
    long = "the cat sees a r\u00e9d bird, " * 7000
    messages = [user(long), assistant(long), user(long), assistant("b")]
    ids, answers = predicted(tokenizer, {"messages": messages})
    assert ids == tokenizer.backend.apply_chat_template(messages)["input_ids"]
    assert answers == [f"{long}<|end|>", "b<|end|>"]


@pytest.mark.slow
def test_memory_does_not_grow_with_the_number_of_long_chats(own):
    peaks = []
    for count in (4, 24):
        file = write_chats("chats.jsonl", [[user("a"), assistant("the cat sees " * 8000)]] * count)
        tracemalloc.start()
        prepare(Corpus.find([file]), own(), "out")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]
