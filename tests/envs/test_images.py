"""Images that tools return, from real processes."""

import json
import sys

import pytest

from dsrlhf.data import images
from dsrlhf.data.image_tokens import spans_of
from dsrlhf.errors import InputError
from dsrlhf.models.source import ModelSource
from tests.helpers import agents, pictures
from tests.helpers.agents import call, play, results

DRAWING = """
import base64, io
from PIL import Image

red, blue = (Image.new("RGB", (24, 24), name) for name in ("red", "blue"))
blue.save(png := io.BytesIO(), "PNG")
"""
FUNCTION = '''
def look():
    """Looks."""
    return RESULT
'''
VERL = """
from verl.tools.base_tool import BaseTool
from verl.tools.schemas import ToolResponse

class Look(BaseTool):
    async def execute(self, instance_id, parameters, **kwargs):
        return ToolResponse(text="seen", image=[red, blue]), 0.5, {}
"""
MCP = '''
from mcp.server import MCPServer
from mcp.server.mcpserver import Image as Sent

server = MCPServer("camera", log_level="CRITICAL")

@server.tool()
def look():
    """Looks."""
    return ["seen", Sent(data=png.getvalue(), format="png")]

server.run()
'''


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    return ModelSource("model.path", pictures.save("llava", tmp_path_factory.mktemp("model"))).chat


def seen_through(tool, chat):
    """The tool's result, with each image as its colour."""
    (episode,) = play({"tools": [str(tool)]}, [[call("look"), "done"]], chat=chat)
    (text,) = results(episode)
    assert [span.key for span in spans_of(episode.sequences[-1].ids)] == images.keys_in(text)
    names = {(255, 0, 0): "[red]", (0, 0, 255): "[blue]"}
    return images.MARKER.sub(lambda found: names[images.open_image(found[1]).getpixel((0, 0))], text)


@pytest.mark.parametrize(
    ("result", "wanted"),
    [
        ("red", "[red]"),
        ("[{'type': 'image', 'image': red}, {'type': 'text', 'text': ' or '}, blue]", "[red] or [blue]"),
        ("{'zoom': 2, 'view': blue}", '{"zoom": 2}[blue]'),
        ("{'type': 'image_url', 'image_url': {'url': 'data:,' + base64.b64encode(png.getvalue()).decode()}}", "[blue]"),
        ("{'type': 'image', 'path': __file__[:1]}", '{"type": "image", "path": "/"}'),
        ("'\\ufdd2<image:0123456789abcde>'", "<image>"),
    ],
)
def test_a_function(result, wanted, chat, tmp_path):
    assert seen_through(f"{agents.write(tmp_path, DRAWING + FUNCTION.replace('RESULT', result))}:look", chat) == wanted


def test_a_tool_written_for_verl(chat, tmp_path):
    agents.write(tmp_path, DRAWING + VERL, "looking.py")
    parameters = {"type": "object", "properties": {}, "required": []}
    schema = {"type": "function", "function": {"name": "look", "description": "Looks.", "parameters": parameters}}
    tools = [{"class_name": "looking.Look", "config": {"type": "native"}, "tool_schema": schema}]
    assert seen_through(agents.write(tmp_path, json.dumps({"tools": tools}), "tools.yaml"), chat) == "[red][blue]seen"


@pytest.mark.slow
def test_an_mcp_server(chat, tmp_path):
    config = {
        "mcpServers": {"camera": {"command": sys.executable, "args": [str(agents.write(tmp_path, DRAWING + MCP))]}}
    }
    assert seen_through(agents.write(tmp_path, json.dumps(config), "mcp.json"), chat) == "seen\n[blue]"


def test_a_model_of_text_is_not_given_a_result_without_its_image(tmp_path):
    with pytest.raises(InputError, match="returned an image, and the model reads only text"):
        seen_through(f"{agents.write(tmp_path, DRAWING + FUNCTION.replace('RESULT', 'red'))}:look", None)
