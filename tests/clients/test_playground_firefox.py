"""The playground's main jobs, in headless Firefox."""

import pytest

from tests.clients.test_playground import SAMPLES
from tests.support.firefox import ENTER, ESCAPE, running_firefox
from tests.support.servers import wait_until

pytestmark = pytest.mark.slow

CHOOSE = """const [list, name] = arguments;
    list.value = name;
    list.dispatchEvent(new Event("change", { bubbles: true }));"""


@pytest.fixture(scope="module")
def firefox(tmp_path_factory):
    with running_firefox(tmp_path_factory.mktemp("firefox")) as browser:
        yield browser


def visit(firefox, server, tab, model):
    firefox.send("url", url="about:blank")
    firefox.send("url", url=f"{server.url}/#/{tab}")
    firefox.find(f"#{tab}")
    firefox.run(CHOOSE, firefox.find("[name=model]"), model)


def summary(firefox, tab):
    return wait_until(lambda: firefox.texts(f"#{tab} .summary")[0])


def move(to, x=0, y=0):
    return {"type": "pointerMove", "origin": to, "x": x, "y": y}


def test_generating_with_alternatives(firefox, server):
    visit(firefox, server, "generate", "gpt2")
    asked = {"prompt": "Grüße aus 東京! Hello, my name is", "max_tokens": 8, "seed": 1}
    for name, value in asked.items():
        firefox.fill(f"[name={name}]", str(value))
    firefox.click("#generate [name=run]")
    assert "gpt2 · 8 tokens" in summary(firefox, "generate")
    expected = server.generate(**asked, logprobs=5)
    assert firefox.texts(".reply") == [asked["prompt"] + expected["text"]]
    firefox.point(move(firefox.find(".token")))
    rivals = [rival["text"].replace(" ", "·") for rival in expected["logprobs"][0]["top"]]
    assert firefox.texts("#rivals .label")[:5] == rivals
    token, popup = firefox.box(".chosen"), firefox.box("#rivals")
    assert popup["left"] < token["left"] < popup["right"]
    assert 0 <= popup["top"] - token["bottom"] < 20


def test_a_chat_is_stopped_and_sent_again(firefox, server):
    visit(firefox, server, "chat", "smol")
    firefox.fill("[name=max_tokens]", "4")
    firefox.fill("[name=seed]", "1")
    server.worker.suspend()
    try:
        firefox.type("[name=message]", f"<b>Ça va ?</b>{ENTER}")
        firefox.find(".said")
        firefox.type("[name=message]", ESCAPE)
        assert summary(firefox, "chat") == "smol · Stopped"
    finally:
        server.worker.resume()
    firefox.click("#chat [name=run]")
    firefox.find(".reply[aria-busy=false]")
    said = [{"role": "user", "content": "<b>Ça va ?</b>"}]
    expected = server.generate(model="smol", messages=said, max_tokens=4, seed=1)
    assert firefox.texts(".said, .reply") == [said[0]["content"], expected["text"]]


def test_classifying_a_picture_a_table_and_a_drawing(firefox, server, tmp_path):
    visit(firefox, server, "classify", "resnet-50")
    firefox.type("[name=file]", str(SAMPLES / "cat.jpg"))
    assert firefox.texts(".scores .winner .label") == ["Egyptian cat"]

    visit(firefox, server, "classify", "digits")
    header, row = (SAMPLES / "digit.csv").read_text().splitlines()
    (file := tmp_path / "цифры.csv").write_text("\n".join([header, *[row] * 60, "1,2"]))
    firefox.type("[name=file]", str(file))
    assert firefox.texts(".totals .bar > :is(.label, .score)") == ["3", "60"]
    assert firefox.texts(".scores > .hint")[0] == "Row 62"
    for rows in (90, 20):
        file.write_text("\n".join([header, *[row] * rows]))
        firefox.click("#classify [name=run]")
        assert "цифры.csv cannot be read" in firefox.texts("#classify .error")[0]

    firefox.run("scrollTo(0, 0)")
    pad, press = firefox.find("canvas"), {"type": "pointerDown", "button": 0}
    stroke = move(pad, -58, -78), press, move(pad, 62, -78), move(pad, -8, 82)
    firefox.point(*stroke, press | {"type": "pointerUp"})
    assert firefox.texts(".scores .winner .label") == ["7"]


def test_ranking_and_tokenizing(firefox, encoders):
    visit(firefox, encoders, "rank", "marco")
    firefox.click("#rank [name=run]")
    assert "insects" in firefox.texts("#rank .winner .label")[0]
    visit(firefox, encoders, "tokenize", "minilm")
    firefox.fill("#tokenize [name=text]", "A pipit")
    wait_until(lambda: firefox.texts(".piece span") == ["[CLS]", "a", "pip", "##it", "[SEP]"])
