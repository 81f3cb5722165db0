"""Images as users have them. A layout is right if its loss is that of plain transformers on the same pictures."""

import base64
import csv
import http.server
import json
import re
import shutil
import struct
import threading
import zlib
from contextlib import chdir
from functools import partial

import datasets
import numpy as np
import pytest
from PIL import Image
from transformers import ProcessorMixin

import dsrlhf
from benchmarks.template_sweep import TEMPLATES
from dsrlhf.config.sections import SFTDataSettings
from dsrlhf.data import images, trl_rows
from dsrlhf.data.conversations import Conversation
from dsrlhf.data.examples import sft_example
from dsrlhf.data.image_rows import ImageRules, with_images
from dsrlhf.models.source import ModelSource
from tests.helpers import faults, pictures, preparing, running, tiny
from tests.helpers.pictures import CHATS, PROMPTS, encoded, picture


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return pictures.save("qwen2_5_vl", tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def plain_loss(model):
    loaded, processor = pictures.load(model), pictures.processor_of(model)
    return lambda rows=CHATS: pytest.approx(pictures.sft_loss(loaded, processor, rows).item(), rel=1e-5)


@pytest.fixture
def sft(sft, model):
    return sft | {"model.path": model}


def loss_on(file, sft, more=()):
    running.run("sft", sft | {"data.train_files": file} | dict(more))
    return running.metrics(sft["trainer.output_dir"])[0]["train/loss"]


def chat(image, text="<image>the cat"):
    return {"messages": [tiny.user(text), tiny.assistant("yes")], "images": [image]}


def on_disk(image, folder):
    (folder / "my pictures").mkdir(exist_ok=True)
    name = f"my pictures/{zlib.crc32(image.tobytes())}.png"
    image.save(folder / name)
    return name


def in_parts(row, part_of):
    """Its turns, with typed parts."""
    waiting = iter(row["images"])

    def part(piece):
        return part_of(next(waiting)) if piece == "<image>" else {"type": "text", "text": piece}

    return [
        turn | {"content": list(map(part, filter(None, re.split("(<image>)", turn["content"]))))}
        for turn in row["messages"]
    ]


def as_url(image):
    return f"data:image/png;base64,{base64.b64encode(encoded(image)).decode()}"


def texts(row):
    return [turn["content"] for turn in row["messages"]]


def sharegpt(row):
    return [{"from": name, "value": text} for name, text in zip(("human", "gpt"), texts(row), strict=True)]


def paths(row, folder):
    return [on_disk(image, folder) for image in row["images"]]


# From a row, and the folder of its file.
IN_JSON = {
    "LLaMA-Factory's ShareGPT": lambda row, at: {"conversations": sharegpt(row), "images": paths(row, at)},
    "LLaMA-Factory's Alpaca": lambda row, at: (
        {"instruction": texts(row)[0], "input": "", "output": texts(row)[1]} | {"images": paths(row, at)}
    ),
    "verl's objects": lambda row, at: row | {"images": [{"image": f"file://{at / each}"} for each in paths(row, at)]},
    "paths from Windows": lambda row, at: row | {"images": [each.replace("/", "\\") for each in paths(row, at)]},
    "OpenAI's parts": lambda row, at: {
        "messages": in_parts(row, lambda image: {"type": "image_url", "image_url": {"url": as_url(image)}})
    },
    "transformers' parts": lambda row, at: {
        "messages": in_parts(row, lambda image: {"type": "image", "path": on_disk(image, at)})
    },
}
TRL_ROWS = [row | {"messages": in_parts(row, lambda _: {"type": "image", "text": None})} for row in CHATS]


@pytest.mark.parametrize("layout", IN_JSON)
def test_a_layout_in_json(layout, sft, plain_loss, tmp_path):
    file = preparing.jsonl(tmp_path / "rows.jsonl", [IN_JSON[layout](row, tmp_path) for row in CHATS])
    assert loss_on(file, sft) == plain_loss()


@pytest.mark.parametrize("save", ["to_parquet", "save_to_disk"])
def test_trls_layout_as_datasets_saves_it(save, sft, plain_loss, tmp_path):
    file = tmp_path / ("rows.parquet" if save == "to_parquet" else "rows")
    getattr(datasets.Dataset.from_list(TRL_ROWS), save)(file)
    assert loss_on(file, sft) == plain_loss()


@pytest.mark.parametrize("wrap", [list, datasets.Dataset.from_list])
def test_pillows_images_from_a_script(wrap, sft, plain_loss):
    assert dsrlhf.sft(sft | {"data.train_files": None}, data=wrap(TRL_ROWS)).metrics[0]["train/loss"] == plain_loss()


def test_in_a_csv_an_image_without_a_mark_comes_first(sft, plain_loss, tmp_path):
    rows = [row for row in CHATS if len(row["images"]) < 2]
    with (file := tmp_path / "rows.csv").open("w", encoding="utf-8-sig", newline="") as stream:
        cells = [(*(text.replace("<image>", "") for text in texts(row)), "".join(paths(row, tmp_path))) for row in rows]
        csv.writer(stream).writerows([("prompt", "response", "image"), *cells])
    assert loss_on(file, sft) == plain_loss(rows)


def test_prepared_rows_keep_their_images_and_none_is_a_duplicate(sft, plain_loss, tmp_path):
    rows = [chat(picture(1)), chat(picture(2))]
    file = preparing.jsonl(
        tmp_path / "rows.jsonl", [row | {"images": paths(row, tmp_path)} for row in [*rows, rows[0]]]
    )
    (tmp_path / "elsewhere").mkdir()
    assert (
        len(preparing.prepare(file, "sft", "--drop", "duplicates", out=tmp_path / "elsewhere/rows.parquet").rows) == 2
    )
    assert loss_on(tmp_path / "elsewhere/rows.parquet", sft) == plain_loss(rows)


def on_its_side(image):
    exif = Image.Exif()
    exif[0x0112] = 6
    return encoded(image.transpose(Image.Transpose.ROTATE_90), exif=exif)


def test_an_image_is_read_as_a_viewer_shows_it(sft, plain_loss, tmp_path):
    grey, clear = picture(4).convert("L"), picture(5).convert("RGBA")
    clear.paste((0, 0, 0, 0), (0, 0, 20, 24))
    white = picture(5)
    white.paste("white", (0, 0, 20, 24))
    deep = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    files = [on_its_side(picture(3)), encoded(clear), encoded(deep), encoded(picture(6).convert("P"), "GIF")]
    shown = [picture(3), white, grey.convert("RGB"), picture(6).convert("P").convert("RGB")]
    file = tiny.write(tmp_path / "rows.parquet", [chat({"bytes": content}) for content in files])
    assert loss_on(file, sft) == plain_loss(list(map(chat, shown)))


def png_header(width, height):
    chunk = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return encoded(picture(1))[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + encoded(picture(1))[33:]


@pytest.mark.parametrize(
    ("content", "changes", "message"),
    [
        (None, {}, "there is no image file bad.png"),
        (encoded(picture(1))[:-200], {}, "bad.png: an image is damaged"),
        (b"<html>", {}, "in none of the formats"),
        (png_header(9000, 8000), {}, "9000 x 8000 is over the limit of 64,000,000 pixels"),
        (png_header(10**6, 10**6), {}, "over the limit of 64,000,000 pixels"),
        (encoded(picture(1, (900, 2))), {}, "the model's processor fails on an image of 900 x 2"),
        (None, {"images": []}, "1 place(s) for an image, as <image> or as a part, and it has 0"),
        (None, {"videos": ["a.mp4"]}, "video"),
        (None, {"audios": ["a.wav"]}, "audio"),
    ],
    ids=range(9),
)
def test_a_flaw_names_its_row_before_training(content, changes, message, sft, out, tmp_path):
    if content:
        (tmp_path / "bad.png").write_bytes(content)
    good = chat(on_disk(picture(1), tmp_path))
    file = preparing.jsonl(tmp_path / "rows.jsonl", [good, {"messages": []}, chat("bad.png") | changes])
    found = running.refusal("sft", sft | {"data.train_files": file})
    assert "rows.jsonl, row 3" in found and message in found and not running.metrics(out)


def test_an_address_is_fetched_only_when_allowed(sft, plain_loss, tmp_path):
    asked = []

    class Files(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            asked.append(self.path)

    picture(1).save(tmp_path / "a.png")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), partial(Files, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        good, bad = (
            preparing.jsonl(tmp_path / f"{name}.jsonl", [chat(f"http://127.0.0.1:{server.server_port}/{name}.png")])
            for name in "ab"
        )
        assert "data.fetch_images=true" in running.refusal("sft", sft | {"data.train_files": good}) and not asked
        assert "status is 404" in running.refusal("sft", sft | {"data.train_files": bad, "data.fetch_images": True})
        assert loss_on(good, sft, {"data.fetch_images": True}) == plain_loss([chat(picture(1))])
        server.shutdown()


@pytest.mark.parametrize("as_trl", [False, True])
def test_a_length_limit_never_cuts_an_image(as_trl, model):
    first = [tiny.user("one"), tiny.assistant("two")]
    row = {"messages": [*first, tiny.user("<image>the cat"), tiny.assistant("yes")], "images": [encoded(picture(1))]}
    chat_format = ModelSource("model.path", model).chat
    values = with_images(row, None, ImageRules(lambda: None))
    make, options = trl_rows.in_place_of(sft_example, SFTDataSettings(train_files="a")) if as_trl else (sft_example, {})
    seen = set()
    for limit in range(8, 70):
        made = make(values, chat_format, limit, truncate=True, **options)
        seen |= {int((tokens.ids < 0).sum()) for tokens in getattr(made, "sequences", ())}
    assert seen == {0, 15}


def test_text_that_spells_a_placeholder_stays_text(sft, tmp_path):
    rows = [chat(encoded(picture(1)), "<image>what is <|image_pad|>"), chat(None, "<|image_pad|>") | {"images": []}]
    assert "2 of 2 rows kept, with 1 image(s) of 15" in running.run(
        "sft", sft | {"data.train_files": tiny.write(tmp_path / "a.parquet", rows)}
    )


def test_a_run_holds_each_image_once_and_not_in_its_token_cache(ppo, model, reward_function, out, tmp_path):
    file = tiny.write(tmp_path / "rows.parquet", pictures.stored(PROMPTS))
    reward = reward_function("def reward(responses, images): return list(map(len, images))")
    running.run("ppo", ppo | reward | {"model.path": model, "data.train_files": file})
    content = encoded(picture(1))
    forms = (content, base64.b64encode(content))
    (holder,) = (each for each in out.rglob("*") if each.is_file() and any(map(each.read_bytes().count, forms)))
    assert holder.parents[1] == out / "images"


def test_a_run_does_not_resume_on_a_changed_image(sft, tmp_path):
    name = on_disk(picture(1), tmp_path)
    sft |= {"data.train_files": preparing.jsonl(tmp_path / "a.jsonl", [chat(name)]), "trainer.max_steps": 2}
    with faults.signal_after(1):
        running.refusal("sft", sft, exit_code=1)
    picture(2).save(tmp_path / name)
    assert "has changed" in running.refusal("sft", sft)
    picture(1).save(tmp_path / name)
    assert "Resuming from" in running.run("sft", sft)


REAL_TEMPLATES = {
    "qwen2_5_vl": "qwen2_5_vl",
    "qwen3_vl": "qwen3_vl",
    "qwen3_5_nothink": "qwen3_5",
    "gemma3": "gemma3",
    "gemma4_v5": "gemma4",
    "llava_next": "llava",
    "smolvlm": "idefics3",
}


@pytest.mark.skipif(not TEMPLATES.is_dir(), reason="the templates are not installed: make templates")
@pytest.mark.parametrize("name", REAL_TEMPLATES)
def test_a_real_template_gives_the_processors_tokens(name, tmp_path):
    path = pictures.save(REAL_TEMPLATES[name], tmp_path)
    text = (TEMPLATES / f"{name}.jinja").read_text()
    text = re.sub(r"<start_of_image>|<\|image\|>", str(pictures.processor_of(path).image_token), text)
    (tmp_path / "chat_template.jinja").write_text(re.sub(r"<end_of_\w+>|<turn\|>", "<|im_end|>", text))
    chat_format, shown = ModelSource("model.path", path).chat, [picture(3, (24, 56)), picture(1)]

    def tokens(turns):
        markers = (images.marker(images.add(encoded(image))) for image in shown)
        marked = [turn | {"content": re.sub("<image>", lambda _: next(markers), turn["content"])} for turn in turns]
        return chat_format.images.model_ids(chat_format.encoder.encode(chat_format.prompt(Conversation(marked)).text))

    turns = [tiny.user("red <image> one"), tiny.assistant("two"), tiny.user("<image>\nblue")]
    wanted = pictures.inputs_of(pictures.processor_of(path), turns, shown, is_prompt=True)["input_ids"][0]
    assert tokens(turns).tolist() == wanted.tolist()

    if "tool" in text:  # some of those print no image in a tool's turn
        call = {"type": "function", "function": {"name": "look", "arguments": {}}}
        turns[1:] = [
            tiny.assistant("") | {"tool_calls": [call]},
            {"role": "tool", "name": "look", "content": "<image>"},
        ]
        placeholder = wanted.mode().values.item()
        assert (tokens(turns) == placeholder).sum() == (wanted == placeholder).sum()


def test_the_processors_template_wins_over_the_language_models(sft, model, plain_loss, out, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    own, config = folder / "chat_template.jinja", folder / "tokenizer_config.json"
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": own.read_text()}))
    config.write_text(json.dumps(json.loads(config.read_text()) | {"chat_template": tiny.CHATML}))
    own.unlink()
    file = tiny.write(tmp_path / "rows.parquet", pictures.stored(CHATS))
    assert loss_on(file, sft, {"model.path": folder}) == plain_loss()
    wanted = ProcessorMixin.get_processor_dict(folder)[0]["chat_template"]
    assert ProcessorMixin.get_processor_dict(out / "final")[0]["chat_template"] == wanted


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "AVIF", "TIFF"])
def test_an_image_on_its_side_has_the_size_that_it_is_shown_in(kind):
    exif = Image.Exif()
    exif[0x0112] = 6
    key = images.add(encoded(picture(1, (40, 24)), kind, exif=exif))
    assert images.size_of(key) == images.open_image(key).size == (24, 40)


def test_a_dark_image_of_16_bits_stays_dark():
    assert images.decoded(encoded(Image.new("I;16", (4, 4), 200))).getpixel((0, 0)) == (0, 0, 0)


@pytest.mark.parametrize(
    ("column", "cell", "name"),
    [("image_path", "a.png", "a.jsonl"), ("image_1", {"bytes": encoded(picture(1))}, "a.parquet")],
    ids=["path", "bytes"],
)
def test_an_image_in_another_column_is_not_left_out(column, cell, name, sft, tmp_path):
    write = preparing.jsonl if name.endswith("jsonl") else tiny.write
    file = write(tmp_path / name, [{"messages": chat(None)["messages"], column: cell}])
    assert f"row 1: `{column}` holds an image" in running.refusal("sft", sft | {"data.train_files": file})


def test_columns_that_only_describe_an_image_are_not_images(sft, plain_loss, tmp_path):
    notes = {"image_size": [40, 24], "docker_image": "python:3.11"}
    rows = [chat(picture(1)), chat(None, "the cat") | {"images": []}]
    files = [
        tiny.write(tmp_path / "a.parquet", pictures.stored([rows[0] | {"image_path": "elsewhere.png"}])),
        tiny.write(tmp_path / "b.parquet", [{"messages": rows[1]["messages"]} | notes]),
    ]
    assert loss_on(f"[{files[0]},{files[1]}]", sft) == plain_loss(rows)


def test_a_pair_whose_sides_have_their_own_images_is_refused(sft, tmp_path):
    (row,) = pictures.stored(pictures.PAIRS[:1])
    file = tiny.write(tmp_path / "a.parquet", [row | {"rejected_images": [{"bytes": encoded(picture(2))}]}])
    assert "row 1: `rejected_images` gives one side" in running.refusal("dpo", sft | {"data.train_files": file})


def test_a_run_finds_images_that_have_arrived_or_moved(sft, plain_loss, tmp_path):
    (first := tmp_path / "first").mkdir()
    (first / "data").mkdir()
    preparing.jsonl(first / "data/rows.jsonl", [chat("a.png")])
    sft |= {"data.train_files": "data/rows.jsonl", "trainer.output_dir": "run", "trainer.max_steps": 2}
    with chdir(first):
        assert "there is no image file a.png" in running.refusal("sft", sft)
        picture(1).save("data/a.png")
        with faults.signal_after(1):
            running.refusal("sft", sft, exit_code=1)
    with chdir(moved := first.rename(tmp_path / "moved")):
        assert "Resuming from" in running.run("sft", sft)
    assert running.metrics(moved / "run")[0]["train/loss"] == plain_loss([chat(picture(1))])


@pytest.mark.parametrize("way", ["ready", "converted", "script"])
def test_an_image_does_not_count_towards_the_limit_of_a_row(way, sft, plain_loss, tmp_path):
    content = encoded(picture(1)) + bytes(9 * 2**20)
    row = chat({"bytes": content})
    if way == "script":
        loss = dsrlhf.sft(sft | {"data.train_files": None}, data=[row, row]).metrics[0]["train/loss"]
    else:
        row = row if way == "ready" else {"conversations": sharegpt(row), "images": row["images"]}
        loss = loss_on(tiny.write(tmp_path / "rows.parquet", [row]), sft)
    assert loss == plain_loss([chat(picture(1))])


@pytest.mark.parametrize("family", ["qwen2_5_vl", "gemma3"])
def test_assistant_only_loss_has_the_processors_mask(family, tmp_path):
    path = pictures.save(family, tmp_path)
    file = tmp_path / "chat_template.jinja"
    marked = "{% if m.role == 'assistant' %}{% generation %}{{ m.content[0].text }}<|im_end|>\n{% endgeneration %}"
    template = file.read_text().replace("{% if m.content is string %}", marked + "{% else %}{% if false %}")
    template = template.replace("<|im_end|>\n{% endfor %}", "<|im_end|>\n{% endif %}{% endfor %}")
    turns = [tiny.user("<image>the cat"), tiny.assistant("yes"), tiny.user("red <image>"), tiny.assistant("no two")]
    row = {"messages": turns, "images": [picture(1), picture(3, (24, 56))]}
    wanted = pictures.processor_of(path).apply_chat_template(
        in_parts(row, lambda image: {"type": "image", "image": image}),
        chat_template=template,
        tokenize=True,
        return_dict=True,
        return_assistant_tokens_mask=True,
    )
    chat_format = ModelSource("model.path", path).chat
    values = with_images(pictures.stored([row])[0], None, ImageRules(lambda: None))
    (tokens,) = trl_rows.sft_row(values, chat_format, 200, True, "assistant", "text", False).sequences
    assert chat_format.images.model_ids(tokens.ids).tolist() == list(wanted["input_ids"][0])
    assert tokens.loss_mask.tolist() == list(map(bool, wanted["assistant_masks"][0]))
