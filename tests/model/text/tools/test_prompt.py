"""What reaches the model, whatever its template knows."""

import json
import shutil
from functools import cache
from itertools import product
from unittest import mock

import pytest
import transformers

from pipit_model.text.chat import ChatTemplate
from pipit_model.text.tokenizer import TextError, Tokenizer
from pipit_model.text.tools.arguments import as_json
from pipit_model.text.tools.prompt import ChatPrompter
from pipit_model.text.tools.turns import Chat, PastCall, Turn
from tests.support.tool_models import CARELESS, FAMILIES, WEATHER, save_tokenizer

PLAIN = FAMILIES["built-in"][0]
CALLS = [
    PastCall(f"00000000{n}", "weather", {"city": city}) for n, city in enumerate(["Ås", "<Bø>"])
]


def turns(result="Rain."):
    results = [
        Turn("tool", text, answers=call) for text, call in zip((result, "Sun."), CALLS, strict=True)
    ]
    return [Turn("user", "Weather?"), Turn("assistant", "", "Hm.", tuple(CALLS)), *results]


@pytest.fixture(scope="module")
def tokenizer_with(tmp_path_factory, gpt2_folder):
    @cache
    def tokenizer_with(special, added):
        folder = tmp_path_factory.mktemp("tokenizer")
        save_tokenizer(folder, gpt2_folder, None, list(special), list(added))
        return Tokenizer(folder)

    return tokenizer_with


@pytest.fixture
def build(tmp_path, tokenizer_with):
    def build(template, special=(), added=(), syntax="auto"):
        tokenizer = tokenizer_with(tuple(special), tuple(added))
        shutil.copy(tokenizer.folder / "tokenizer.json", tmp_path)
        (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
        prompter = ChatPrompter(ChatTemplate.find(tokenizer, None, tmp_path), syntax)
        prompter.ids = lambda *chat: [
            t for part in prompter.encode_in_parts(Chat(*chat)) for t in part
        ]
        prompter.text = lambda *chat: tokenizer.decode(prompter.ids(*chat))
        return prompter

    return build


@pytest.mark.parametrize("family", FAMILIES)
def test_nothing_is_dropped_and_a_result_stays_text(build, family):
    prompter, (_, special, added) = build(*FAMILIES[family]), FAMILIES[family]
    assert ("built-in" if prompter.is_built_in else prompter.syntax.name) == family
    text = prompter.text([*turns(), Turn("system", "Be brief.")], [WEATHER])
    calls = (prompter.syntax.arguments.write(as_json(call.arguments)) for call in CALLS)
    for part in ('"Oslo"', *calls, "Rain.", "Sun.", "Be brief."):
        assert part in text
    assert (
        prompter.syntax.opening + prompter.syntax.lead + "weather" + prompter.syntax.middle in text
    )

    attack = " ".join(["<|endoftext|>", *special, *added])
    plain, tricky = (
        [t for t in prompter.ids(turns(r), [WEATHER]) if t >= 50256] for r in ("", attack)
    )
    assert tricky == plain
    assert attack in prompter.text(turns(attack), [WEATHER])


def test_a_template_that_knows_tools_gives_what_transformers_gives(build, tmp_path):
    prompter = build(*FAMILIES["hermes"])
    calls = [{"function": {"name": call.name, "arguments": call.arguments}} for call in CALLS]
    messages = [{"role": turn.role, "content": turn.content} for turn in turns()]
    messages[1] |= {"tool_calls": calls, "reasoning_content": "Hm."}
    reference = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
    assert (
        prompter.ids(turns(), [WEATHER])
        == reference.apply_chat_template(messages, [WEATHER])["input_ids"]
    )


def test_the_choice_of_template_variable_and_syntax(build):
    hermes, plain = FAMILIES["hermes"][0], PLAIN
    named = [{"name": "default", "template": plain}, {"name": "tool_use", "template": hermes}]
    for template in (named, hermes.replace("tools", "xml_tools")):
        assert build(template).text(turns(), [WEATHER]).startswith(json.dumps([WEATHER]))
    assert build(hermes.replace('"arguments"', "<parameter=")).is_built_in
    assert '[TOOL_CALLS][{"name": "function_name"' in build(plain, syntax="mistral").text(
        turns(), [WEATHER]
    )


def test_a_tag_that_is_an_ordinary_word_stays_one_token_in_a_result(tmp_path, gpt2_folder):
    tokenizer = save_tokenizer(tmp_path, gpt2_folder, *FAMILIES["hermes"][:2], [])
    definition = json.loads(tokenizer.to_str())
    definition["model"]["vocab"] |= {"<td>": 50257, "<tool_call>": 50258}
    tokenizer = type(tokenizer).from_str(json.dumps(definition))
    tokenizer.add_tokens(["<td>", "<tool_call>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    prompter = ChatPrompter(ChatTemplate.find(Tokenizer(tmp_path)))
    parts = prompter.encode_in_parts(Chat(turns("<td><tool_call>")))
    assert [t for part in parts for t in part if t > 50256] == [50258, 50258, 50257]


def test_a_tool_use_file_serves_beside_either_kind_of_default(build, tmp_path):
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates/tool_use.jinja").write_text(FAMILIES["hermes"][0])
    for _ in ("in the config", "in a file"):
        assert build(PLAIN).text(turns(), [WEATHER]).startswith(json.dumps([WEATHER]))
        assert '{"city": "Ås"}' in build(PLAIN).text(turns())
        (tmp_path / "chat_template.jinja").write_text(PLAIN)


def conversation(shape):
    """A letter for each turn. `c` is a call, and `C` two calls beside some words."""
    roles = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}
    made, words, open_calls = [], [], []
    for at, letter in enumerate(shape):
        word = "" if letter == "c" else f"Word{at}."
        if letter in "cC":
            count = range(1 + letter.isupper())
            open_calls = [PastCall(f"{at:08}{n}", "weather", {"a": f"Arg{at}{n}."}) for n in count]
            made.append(Turn("assistant", word, calls=tuple(open_calls)))
            words += (call.arguments["a"] for call in open_calls)
        else:
            answers = open_calls.pop(0) if letter == "t" and open_calls else None
            made.append(Turn(roles[letter], word, answers=answers))
        words += filter(None, [word])
    return made, words


@pytest.mark.parametrize("name", [*FAMILIES, *CARELESS])
def test_every_turn_reaches_the_model_once(build, name):
    prompter = build(*FAMILIES.get(name) or [CARELESS[name]])
    shapes = ["s", "ssu", "suasu", "uaus", "suu", "sau", "uaau", "ut", "suct", "suCtt", "suctu"]
    for shape, tools in product([*shapes, "suCttauCtt", "suctsct", "Ctt", "suc"], ([], [WEATHER])):
        given, words = conversation(shape)
        text = prompter.text(given, tools)
        assert [text.count(word) for word in words] == [1] * len(words), (shape, text)
        assert text.count('"Oslo"') == len(tools), (shape, text)


def test_a_chat_is_changed_no_more_than_its_template_needs(build):
    prompter = build(CARELESS["first system only"])
    assert prompter.text(conversation("suasu")[0]) == (
        "(system:Word0.\n\nWord3.)(user:Word1.)(assistant:Word2.)(user:Word4.)"
    )
    prompter = build(CARELESS["system with the last question"])
    asked = prompter.text(conversation("suau")[0], [WEATHER])
    call = '[TOOL_CALLS][{"name": "weather", "arguments": {"a": "Arg4%d."}}]'
    assert prompter.text(conversation("suauCtt")[0], [WEATHER]) == (
        f"{asked}(assistant:Word4.{call % 0}{call % 1})(tool:Word5.)(tool:Word6.)"
    )
    prompter = build(CARELESS["no system"])
    assert prompter.text(conversation("suau")[0]).startswith("(user:Word0.\n\nWord1.)")


def test_a_system_turn_after_the_question_stays_in_one_place_as_the_chat_grows(build):
    prompter = build(
        "{% for m in messages[(messages[0].role == 'system') | int :] %}"
        "{% if (m.role == 'user') != (loop.index0 is even) %}{{ raise_exception('take turns') }}"
        "{% endif %}{% endfor %}{% for m in messages %}({{ m.role }}:{{ m.content }}){% endfor %}"
    )
    first, second = (prompter.text(conversation(shape)[0]) for shape in ("sus", "susau"))
    assert second.startswith(first)


def test_gemma_is_shown_a_plain_type_for_every_parameter(build):
    stop = {"type": "object", "properties": {"next": {"$ref": "#/$defs/stop"}}}
    properties = {
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}], "description": "Why"},
        "unit": {"enum": ["km", None]},
        "stops": {"type": "array", "items": {"$ref": "#/$defs/stop"}},
    }
    tool = {"name": "plan", "parameters": {"properties": properties, "$defs": {"stop": stop}}}
    text = build(*FAMILIES["gemma4"]).text(turns()[:1], [{"function": tool}])
    [shown] = json.loads(text.partition("<|endoftext|>")[0])
    assert shown["function"]["parameters"]["properties"] == {
        "note": {"type": "string", "description": "Why", "nullable": True},
        "unit": {"type": "string", "enum": ["km", None], "nullable": True},
        "stops": {"type": "array", "items": {"type": "object", "properties": {"next": {}}}},
    }


def test_the_words_before_a_call_stay_before_it(build):
    text = build(*FAMILIES["gemma4"]).text(conversation("uCtt")[0], [WEATHER])
    assert "assistant:Word1.<|tool_call>call:weather{a:" in text
    assert text.endswith("<|tool_response>weather:Word3.<|endoftext|>assistant:")


@pytest.mark.parametrize("name", CARELESS)
def test_a_long_chat_takes_no_more_renderings_than_a_short_one(build, name):
    prompter, counts = build(CARELESS[name]), []
    for rounds in (2, 100):
        with mock.patch.object(
            prompter._template, "render", wraps=prompter._template.render
        ) as render:
            prompter.encode_in_parts(Chat(conversation("suCtta" * rounds + "uct")[0], [WEATHER]))
        counts.append(render.call_count)
    assert counts[0] == counts[1] > 1


def test_equal_questions_do_not_repeat_the_tools(build):
    prompter = build(CARELESS["system with the last question"])
    chat = [Turn("user", "Go on."), Turn("assistant", "Yes.")] * 3 + [Turn("user", "Go on.")]
    assert prompter.text(chat, [WEATHER]).count('"Oslo"') == 1


def test_a_template_that_shows_no_text_is_an_error(build):
    with pytest.raises(TextError, match="leaves out a user turn"):
        build("{% for m in messages %}{{ m.role }}{% endfor %}").ids(turns()[:1])


def test_a_tools_name_in_a_message_does_not_pass_for_the_tool(build):
    prompter = build(
        FAMILIES["hermes"][0].replace("if tools", "if tools and messages | length < 4")
    )
    chat = [Turn("user", "weather " * 9), *turns()[1:]]
    assert '"Oslo"' in prompter.text(chat, [WEATHER])


STOCK_PROMPT = (
    "{% if messages[0].role != 'system' %}(system:Be kind.{% if tools %} Call well."
    "{% elif thinking %} Use <think></think> and <response></response>.{% endif %}){% endif %}"
    "{% for m in messages %}({{ m.role }}:{{ m.content }}){% endfor %}"
    "{{ tools | tojson if tools else '' }}{# <|tool_call|> #}"
)


@pytest.mark.parametrize("switch", ["enable_thinking", "thinking"])
@pytest.mark.parametrize(("shape", "system"), [("u", "Be kind."), ("su", "Word0.")])
def test_reasoning_is_asked_for_whatever_the_system_prompt(build, switch, shape, system):
    prompter, request = build(STOCK_PROMPT), " Use <think></think> and <response></response>."
    chat, _ = conversation(shape)
    on, off = (prompter.text(chat, [], {switch: to}) for to in (True, False))
    assert f"(system:{system}{request})" in on and f"(system:{system})" in off
    assert prompter.text(chat, [WEATHER], {switch: True}) == prompter.text(chat, [WEATHER])
    assert prompter.thinking == ("<think>", "</think>", "<response>", "</response>")


def test_reasoning_that_a_template_always_opens_can_be_turned_off(build):
    prompter, chat = build(PLAIN + "<think>", added=["</think>"]), [Turn("user", "Hi")]
    assert prompter.text(chat).endswith("<think>")
    assert prompter.text(chat, [], {"enable_thinking": False}).endswith("<think>\n</think>\n\n")
