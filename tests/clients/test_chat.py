"""`pipit chat`, from a pipe and at a terminal."""

import signal
from functools import partial

import pexpect
import pytest

from pipit_server import LanguageModel
from tests.support.servers import PIPIT, clean_environment, wait_until


def test_a_pipe_holds_one_conversation_with_a_server(pipit, server):
    flags = "--temperature", 0, "--max-tokens", 6, "--system", "Be brief."
    ran = pipit("chat", *flags, stdin="\ufeffMy name is Zoë.\r\n\nWho am I?\n".encode())
    messages, replies = [{"role": "system", "content": "Be brief."}], []
    for said in ("My name is Zoë.", "Who am I?"):
        messages.append({"role": "user", "content": said})
        reply = server.generate(model="smol", messages=messages, temperature=0, max_tokens=6)
        replies.append(reply["text"])
        messages.append({"role": "assistant", "content": reply["text"]})
    assert (ran.code, ran.out) == (0, "".join(f"{text}\n" for text in replies))

    refused = pipit("chat", "--model", "gpt2", stdin=b"Hi")
    assert refused.code == 1
    assert "needs a chat template, and there is none for gpt2" in refused.err


def test_a_full_context_drops_the_oldest_turns(command, tiny_folder, tmp_path, monkeypatch):
    template = tmp_path / "chat.jinja"
    template.write_text("{% for m in messages %}{{ m.content }}\n{% endfor %}")
    chats, stream = [], LanguageModel.stream

    def watched(model, chat, **options):
        chats.append([turn["content"] for turn in chat if turn["role"] != "assistant"])
        return stream(model, chat, **options)

    monkeypatch.setattr(LanguageModel, "stream", watched)
    one, two, three, four = (f"{word}{' a' * 15}" for word in ("one", "two", "three", "four"))
    flags = ["--chat-template", template, "--context-length", 64, "--device", "cpu"]
    flags += ["--max-tokens", 2, "--system", "rules", "--seed", 1]
    lines = [one, two, three, "long " * 100, four, "/clear", one]
    ran = command("chat", tiny_folder, *flags, stdin="\n".join(lines).encode())

    said = [[one], [one, two], [one, two, three], [two, three, four], [one]]
    assert chats == [["rules", *texts] for texts in said]
    assert "the oldest turn is dropped" in ran.err
    assert "do not fit the context of 64" in ran.err
    assert ran.code == 1


@pytest.mark.slow
@pytest.mark.parametrize("is_local", [False, True], ids=["server", "local"])
def test_at_a_terminal_ctrl_c_stops_only_the_reply(is_local, server, smollm_folder, tmp_path):
    environment = clean_environment(
        PIPIT_URL=server.url, no_proxy="127.0.0.1", XDG_STATE_HOME=str(tmp_path), TERM="xterm"
    )
    environment["PROMPT_TOOLKIT_NO_CPR"] = "1"
    arguments = [*PIPIT[1:], "chat", "--temperature", "0", "--max-tokens", "2000"]
    arguments += [str(smollm_folder), "--device", "cpu"] * is_local
    cancelled = server.metric("requests_total", outcome="cancelled")
    how = {"env": environment, "encoding": "utf-8", "timeout": 120}
    # If the tests are a background job, their children inherit that Ctrl-C is ignored.
    how["preexec_fn"] = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with pexpect.spawn(PIPIT[0], arguments, **how) as chat:
        chat.expect(">>>")
        chat.send("rite a very long story about a bird.\x01W\r")  # Ctrl-A goes to the start
        chat.expect(" the ")
        chat.sendintr()
        chat.expect(r"\[stopped\]")
        chat.expect(">>>")
        if not is_local:
            wait_until(lambda: server.metric("requests_total", outcome="cancelled") > cancelled)
        chat.send("\x1b[A")  # the up arrow
        chat.expect("Write a very long")
        chat.send("\x15/clear\r")  # Ctrl-U empties the line
        chat.expect("a new chat")
        chat.expect(">>>")
        chat.send("What is the capital of France?\r")
        chat.expect("Paris")
        chat.expect(">>>")
        chat.sendeof()
        chat.expect(pexpect.EOF)
    assert chat.exitstatus == 0
    history = tmp_path / "pipit/chat_history"
    assert "Write a very long story" in history.read_text()
    assert history.stat().st_mode & 0o077 == 0
