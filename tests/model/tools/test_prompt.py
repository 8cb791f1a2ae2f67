"""What reaches the model, whatever its template knows."""

import json

import pytest
import transformers

from pipit_model.tokenizer import TextError, Tokenizer
from pipit_model.tokenizer.chat import ChatTemplate
from pipit_model.tools.prompt import Chat, ChatPrompter, PastCall, Turn
from tests.support.tool_models import FAMILIES, WEATHER, save_tokenizer

CALLS = [
    PastCall(f"00000000{n}", "weather", {"city": city}) for n, city in enumerate(["Ås", "<Bø>"])
]


def turns(result="Rain."):
    results = [
        Turn("tool", text, answers=call) for text, call in zip((result, "Sun."), CALLS, strict=True)
    ]
    return [Turn("user", "Weather?"), Turn("assistant", "", "Hm.", tuple(CALLS)), *results]


@pytest.fixture
def build(tmp_path, gpt2_folder):
    def build(template, special=(), added=(), syntax="auto"):
        save_tokenizer(tmp_path, gpt2_folder, template, list(special), list(added))
        prompter = ChatPrompter(ChatTemplate.find(tokenizer := Tokenizer(tmp_path)), syntax)
        prompter.ids = lambda *chat: [
            t for part in prompter.encode_in_parts(Chat(*chat)) for t in part
        ]
        prompter.text = lambda *chat: tokenizer.decode(prompter.ids(*chat))
        return prompter

    return build


@pytest.mark.parametrize("family", FAMILIES)
def test_nothing_is_dropped_and_a_result_stays_text(build, family):
    own, (_, special, added) = build(*FAMILIES[family]), FAMILIES[family]
    assert ("built-in" if own.is_built_in else own.syntax.name) == family
    text = own.text([*turns(), Turn("system", "Be brief.")], [WEATHER])
    for part in ('"Oslo"', '{"city": "Ås"}', '{"city": "<Bø>"}', "Rain.", "Sun.", "Be brief."):
        assert part in text
    assert own.syntax.opening + own.syntax.lead + "weather" + own.syntax.middle in text

    attack = " ".join(["<|endoftext|>", *special, *added])
    plain, tricky = ([t for t in own.ids(turns(r), [WEATHER]) if t >= 50256] for r in ("", attack))
    assert tricky == plain
    assert attack in own.text(turns(attack), [WEATHER])


def test_a_template_that_knows_tools_gives_what_transformers_gives(build, tmp_path):
    own = build(*FAMILIES["hermes"])
    calls = [{"function": {"name": call.name, "arguments": call.arguments}} for call in CALLS]
    messages = [{"role": turn.role, "content": turn.content} for turn in turns()]
    messages[1] |= {"tool_calls": calls, "reasoning_content": "Hm."}
    reference = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
    assert (
        own.ids(turns(), [WEATHER])
        == reference.apply_chat_template(messages, [WEATHER])["input_ids"]
    )


def test_the_choice_of_template_variable_and_syntax(build):
    hermes, plain = FAMILIES["hermes"][0], FAMILIES["built-in"][0]
    named = [{"name": "default", "template": plain}, {"name": "tool_use", "template": hermes}]
    for template in (named, hermes.replace("tools", "xml_tools")):
        assert build(template).text(turns(), [WEATHER]).startswith(json.dumps([WEATHER]))
    assert build(hermes.replace('"arguments"', "<parameter=")).is_built_in
    assert '[TOOL_CALLS][{"name": "function_name"' in build(plain, syntax="mistral").text(
        turns(), [WEATHER]
    )


def test_a_template_that_drops_tools_only_sometimes_is_caught(build):
    own = build(FAMILIES["hermes"][0].replace("if tools", "if tools and messages | length < 4"))
    with pytest.raises(TextError, match="left out the tool weather"):
        own.ids(turns(), [WEATHER])
