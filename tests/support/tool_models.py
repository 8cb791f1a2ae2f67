"""Chat templates in each family's manner, and small models that go with them."""

import json
from itertools import pairwise

import tokenizers
import torch

from tests.support.tiny_models import tiny_model

EOS = 50256
THOUGHT, ANSWER = "I should look that up.", "It is raining in Oslo."

_ROLE = "{% for m in messages %}<|endoftext|>{{ m.role }}:{{ m.content }}"
_END = "{% endfor %}<|endoftext|>assistant:"
_CALLS = "{% for c in m.tool_calls or [] %}"
_LISTED = '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}'
_LLAMAS = _LISTED.replace('"arguments"', '"parameters"')
_ARGUMENTS = "{% for key, value in c.function.arguments.items() %}"
_TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}"

# For each syntax: a template, its special tokens, and its other added ones.
FAMILIES = {
    "hermes": (
        f"{_TOOLS}{_ROLE}{{{{ m.reasoning_content }}}}{_CALLS}<tool_call>\n{_LISTED}\n</tool_call>"
        f"{{% endfor %}}{_END}",
        [],
        ["<tool_call>", "</tool_call>", "<tool_response>"],
    ),
    "llama3": (
        f"{_TOOLS}{{# ipython #}}{_ROLE}{{% if 'tool_calls' in m and m.tool_calls | length != 1 %}}"
        "{{ raise_exception('one call at a time') }}{% endif %}"
        f"{_CALLS}{_LLAMAS}{{% endfor %}}{_END}",
        ["<|python_tag|>"],
        [],
    ),
    "mistral": (
        f"{_TOOLS}{_ROLE}{{% if m.role == 'system' and not loop.first %}}"
        "{{ raise_exception('roles must alternate') }}{% endif %}"
        f"{_CALLS}{{% if c.id | length != 9 %}}{{{{ raise_exception('9 long') }}}}{{% endif %}}"
        f"[TOOL_CALLS][{_LISTED}]{{% endfor %}}{_END}",
        ["[TOOL_CALLS]"],
        [],
    ),
    "mistral-args": (
        f"{_TOOLS}{_ROLE}{_CALLS}[TOOL_CALLS]{{{{ c.function.name }}}}[ARGS]"
        f"{{{{ c.function.arguments | tojson }}}}{{% endfor %}}{_END}",
        ["[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"],
        [],
    ),
    "phi": (
        f"{_ROLE}{{% if m.tools %}}<|tool|>{{{{ m.tools }}}}<|/tool|>{{% endif %}}{_END}",
        ["<|tool|>", "<|/tool|>", "<|tool_call|>", "<|/tool_call|>"],
        [],
    ),
    "granite3": (f"{_TOOLS}{{# <|tool_call|> #}}{_ROLE}{_END}", ["<|tool_call|>"], []),
    "qwen-xml": (
        f"{_TOOLS}{_ROLE}{_CALLS}<tool_call>\n<function={{{{ c.function.name }}}}>\n{_ARGUMENTS}"
        "<parameter={{ key }}>\n{{ value }}\n</parameter>\n{% endfor %}</function>\n</tool_call>"
        f"{{% endfor %}}{_END}",
        [],
        ["<tool_call>", "</tool_call>"],
    ),
    # As in Gemma 4's, results stand inside the turn that called, before that turn's words.
    "gemma4": (
        _TOOLS + "{% for m in messages %}{% if m.role != 'tool' %}<|endoftext|>{{ m.role }}:"
        f"{_CALLS}<|tool_call>call:{{{{ c.function.name ~ '{{' }}}}{_ARGUMENTS}"
        '{{ key }}:<|"|>{{ value }}<|"|>{% endfor %}}<tool_call|>{% endfor %}'
        f"{_CALLS}{{% for r in messages if r.tool_call_id == c.id %}}"
        "<|tool_response>{{ c.function.name }}:{{ r.content }}{% endfor %}{% endfor %}"
        f"{{{{ m.content }}}}{{% endif %}}{_END}",
        ["<|tool_call>", "<tool_call|>", '<|"|>', "<|tool_response>", "<|channel>", "<channel|>"],
        [],
    ),
    "built-in": (f"{_ROLE}{_END}", [], []),
}

_EACH = "{% for m in messages %}"
_SHOWN = "({{ m.role }}:{{ m.content }})"

# Templates that skip or refuse turns, in the ways that published ones do.
CARELESS = {
    "first system only": (
        f"{_EACH}{{% if loop.first or m.role != 'system' %}}{_SHOWN}{{% endif %}}{{% endfor %}}"
    ),
    "system with the last question": (
        "{% set asked = messages | selectattr('role', 'eq', 'user') | list %}"
        f"{_EACH}{{% if m.role == 'user' %}}{{% if m == asked[-1] %}}{_TOOLS}{{% endif %}}"
        "(user:{% if loop.last and messages[0].role == 'system' %}"
        "{{ messages[0].content ~ '\\n\\n' }}{% endif %}{{ m.content }})"
        f"{{% elif m.tool_calls %}}(assistant:{_CALLS}[TOOL_CALLS][{_LISTED}]{{% endfor %}})"
        f"{{% elif m.role != 'system' %}}{_SHOWN}{{% endif %}}{{% endfor %}}"
    ),
    "no system": (
        f"{_EACH}{{% if m.role != loop.cycle('user', 'assistant') %}}"
        f"{{{{ raise_exception('take turns') }}}}{{% endif %}}{_SHOWN}{{% endfor %}}"
    ),
    "no words beside a call": (
        f"{_TOOLS}{{# ipython #}}{_EACH}{_CALLS}{_LLAMAS}{{% else %}}"
        "{{ m.content | trim | tojson }}{% endfor %}{% endfor %}"
    ),
    "last turn only": "{{ messages[-1].content }}",
}

# The scripted model's template ends in a cue, and each of these tokens leads to the next.
_SCRIPTS = (
    ("<ask>", "<think>", THOUGHT, "</think>", "\n\n", "<tool_call>"),
    ("<ask now>", "Let me see. ", "<tool_call>"),
    ("<tell>", ANSWER),
)
_CUE = (
    "{% if messages[-1].role == 'tool' %}<tell>{% elif enable_thinking is false %}<ask now>"
    "{% else %}<ask>{% endif %}"
)


def function(name, **properties):
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "parameters": schema}}


WEATHER = function("weather", city={"enum": ["Oslo"]})


def save_tokenizer(folder, gpt2_folder, template, special, added):
    tokenizer = tokenizers.Tokenizer.from_file(str(gpt2_folder / "tokenizer.json"))
    tokenizer.add_special_tokens(special)
    tokenizer.add_tokens(added)
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    return tokenizer


def save_babbler(folder, gpt2_folder, family):
    """A random model, which only a grammar can make sense of."""
    size = save_tokenizer(folder, gpt2_folder, *FAMILIES[family]).get_vocab_size()
    tiny_model(vocab_size=size, eos_token_id=EOS, n_positions=1024).save_pretrained(folder)


def save_agent(folder, gpt2_folder):
    """It thinks and opens a call, or answers a result."""
    save_reciter(folder, gpt2_folder, "hermes", _CUE, _SCRIPTS)


def save_reciter(folder, gpt2_folder, family, cue, scripts):
    """Each word of a script leads to the next. Otherwise it ends as soon as it may."""
    template, special, added = FAMILIES[family]
    words = list(dict.fromkeys(word for script in scripts for word in script))
    added = added + [word for word in words if word not in special]
    tokenizer = save_tokenizer(folder, gpt2_folder, template + cue, special, added)
    sizes = {"n_embd": 32, "n_head": 1, "n_layer": 1, "n_positions": 1024}
    size = tokenizer.get_vocab_size()
    model = tiny_model(vocab_size=size, eos_token_id=EOS, tie_word_embeddings=False, **sizes)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
        model.transformer.ln_f.weight[:31], model.transformer.ln_f.bias[31] = 1, 1
        model.lm_head.weight[EOS, 31] = 30
        # Like a trained model, it writes no needless escape.
        escapes = [token for text, token in tokenizer.get_vocab().items() if "\\" in text]
        model.lm_head.weight[escapes, 31] = -30
        for script in scripts:
            for word, following in pairwise(script):
                model.transformer.wte.weight[tokenizer.token_to_id(word), words.index(word)] = 1
                model.lm_head.weight[tokenizer.token_to_id(following), words.index(word)] = 12
    model.save_pretrained(folder)
