"""The endpoint, by OpenAI's own client, which checks each response against the types made from their specification."""

import base64
import http.client
import json
import os
import socket
import time
import tracemalloc
import typing
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import jsonschema
import pytest

from dsrlhf.data import images
from dsrlhf.data.image_tokens import spans_of
from dsrlhf.envs.agents import chat_completions, endpoint, responses
from dsrlhf.envs.agents.protocol import AgentReply, Refusal
from dsrlhf.models.source import ModelSource
from tests.helpers import own_agents, pictures
from tests.helpers.agents import call
from tests.helpers.own_agents import ECHO, assert_exact, in_turn
from tests.helpers.tiny import assistant, user

openai = pytest.importorskip("openai", reason="agent libraries are not installed: make test-peers")
HELLO = [user("hello")]
FLAT_ECHO = {"type": "function", **ECHO["function"], "strict": True}
TWO_CALLS = "Let me see.\n" + call("echo", word="é") + "\n" + call("echo", word="b", times=2)


def raw(it, body, path="/v1/chat/completions", headers=None, reads=True):
    connection = http.client.HTTPConnection(urlsplit(it.base_url).netloc, timeout=30)
    body = json.dumps(body) if isinstance(body, dict) else body
    connection.request("POST", path, body, {"Authorization": f"Bearer {it.key}"} | (headers or {}))
    return connection.getresponse() if reads else connection


@pytest.mark.parametrize("streams", [False, True])
def test_chat_completions(streams, live):
    def ask(messages):
        if not streams:
            return it.ask(messages, tools=[ECHO])
        options = {"tools": [ECHO | {"function": ECHO["function"] | {"strict": True}}]}
        options["stream_options"] = {"include_usage": True}
        with it.client.chat.completions.stream(model="m", messages=messages, **options) as stream:
            return stream.get_final_completion()

    with live(in_turn(TWO_CALLS, "done")) as it:
        first = ask(HELLO)
        message = first.choices[0].message
        results = [{"role": "tool", "tool_call_id": each.id, "content": each.id} for each in message.tool_calls]
        second = ask([*HELLO, message, *results])
    assert (message.content, first.choices[0].finish_reason) == ("Let me see.", "tool_calls")
    arguments = [json.loads(each.function.arguments) for each in message.tool_calls]
    assert arguments == [{"word": "é"}, {"word": "b", "times": 2}]
    assert (second.choices[0].message.content, second.choices[0].finish_reason) == ("done", "stop")
    request, ids = it.sampler.sampled[0]
    assert (first.usage.prompt_tokens, first.usage.completion_tokens) == (len(request.prompt), len(ids))
    assert [record.result.text for record in it.episode.calls] == [each.id for each in message.tool_calls]
    assert len({each.id for each in message.tool_calls}) == 2 and len(it.episode.sequences) == 1
    assert_exact(it.episode, it.sampler)


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("by_id", [False, True])
def test_responses(streams, by_id, live):
    def ask(**more):
        options = {"model": "m", "instructions": "Be brief.", "tools": [FLAT_ECHO], **more}
        if not streams:
            return it.client.responses.create(**options)
        with it.client.responses.stream(**options) as stream:
            deltas = "".join(event.delta for event in stream if event.type == "response.output_text.delta")
            assert deltas == stream.get_final_response().output_text
            return stream.get_final_response()

    with live(in_turn(TWO_CALLS, "done")) as it:
        first = ask(input="hello")
        results = [{"type": "function_call_output", "call_id": c.call_id, "output": "!"} for c in first.output[1:]]
        second = (
            ask(input=results, previous_response_id=first.id) if by_id else ask(input=[*HELLO, *first.output, *results])
        )
        with pytest.raises(openai.BadRequestError, match="logprobs"):
            ask(input="?", include=["message.output_text.logprobs"])
        with pytest.raises(openai.BadRequestError, match="not found"):
            ask(input="?", previous_response_id="resp_1")
    assert [item.type for item in first.output] == ["message", "function_call", "function_call"]
    assert (first.output_text, second.output_text, second.status) == ("Let me see.", "done", "completed")
    assert [turn["role"] for turn in it.episode.messages] == "system user assistant tool tool assistant".split()
    assert len(it.episode.sequences) == 1
    assert_exact(it.episode, it.sampler)


def test_a_history_that_is_sent_again_and_again_is_stored_once():
    store, history = responses.Store(), [user(f"{turn:10000}") for turn in range(40)]
    tracemalloc.start()
    for turn in range(1, len(history) + 1):
        body = json.loads(json.dumps({"input": history[:turn]}))
        responses.Response(body, store).response([AgentReply(str(turn), "yes", "", [], False, 1, 1)])
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 4 * len(json.dumps(history))
    again = responses.Response({"input": "and?", "previous_response_id": "resp_2"}, store)
    assert again.request.conversation.messages == [*history[:2], assistant("yes"), user("and?")]


@pytest.mark.skipif(not os.environ.get("OPENAI_OPENAPI"), reason="OPENAI_OPENAPI does not name OpenAI's openapi.json")
def test_against_the_published_specification(live):
    def as_json_schema(value):
        if not isinstance(value, dict):
            return list(map(as_json_schema, value)) if isinstance(value, list) else value
        schema = {key: as_json_schema(part) for key, part in value.items()}
        return {"anyOf": [schema, {"type": "null"}]} if schema.pop("nullable", None) is True else schema

    components = as_json_schema(json.loads(Path(os.environ["OPENAI_OPENAPI"]).read_text())["components"])

    def check(value, name):
        schema = {"$ref": f"#/components/schemas/{name}", "components": components}
        jsonschema.Draft202012Validator(schema).validate(value)

    apis = [
        ("/v1/chat/completions", {"messages": HELLO, "tools": [ECHO]}, "max_tokens"),
        ("/v1/responses", {"input": "hello", "tools": [FLAT_ECHO]}, "max_output_tokens"),
    ]
    names = [
        ("CreateChatCompletionResponse", "CreateChatCompletionStreamResponse"),
        ("Response", "ResponseStreamEvent"),
    ]
    with live(lambda context: TWO_CALLS) as it:
        for (path, body, limit), (whole, event) in zip(apis, names, strict=True):
            for more in ({}, {limit: 3}):
                check(json.load(raw(it, body | more, path)), whole)
                streamed = raw(it, body | more | {"stream": True, "stream_options": {"include_usage": True}}, path)
                events = [line[6:] for line in streamed.read().decode().splitlines() if line.startswith("data: {")]
                assert len(events) > 3
                for each in events:
                    check(json.loads(each), event)
            check(json.load(raw(it, body | {"tools": 3}, path)), "ErrorResponse")
        check(it.client.models.with_raw_response.list().http_response.json(), "ListModelsResponse")


def test_every_parameter_that_the_client_has_is_known():
    from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming
    from openai.types.responses.response_create_params import ResponseCreateParamsStreaming

    unknown = []
    for body, theirs in (
        (chat_completions, CompletionCreateParamsStreaming),
        (responses, ResponseCreateParamsStreaming),
    ):
        for name in typing.get_type_hints(theirs):
            try:
                body._Body.read({name: "x"} | ({"messages": HELLO} if body is chat_completions else {}))
            except Refusal as refusal:
                unknown += [name] * (refusal.body["error"]["code"] == "unknown_parameter")
    assert not unknown


def test_models_and_what_is_not_served(live):
    with live(None) as it:
        assert [(model.id, model.max_model_len) for model in it.client.models.list()] == [("dsrlhf", 2000)]
        assert it.client.models.retrieve("Qwen/Qwen3-8B").id == "Qwen/Qwen3-8B"
        with pytest.raises(openai.NotFoundError, match="/v1/embeddings"):
            it.client.embeddings.create(model="m", input="a")
    assert it.episode.finish_reason == "error" and "/v1/embeddings" in it.episode.error


def part(kind, **more):
    return {"messages": [user([{"type": kind, **more}])]}


def called(arguments):
    function = {"name": "echo", "arguments": arguments}
    return {"messages": [*HELLO, {"role": "assistant", "tool_calls": [{"id": "a", "function": function}]}]}


REFUSED = [
    ({"response_format": {"type": "json_object"}}, "unsupported_parameter", "response_format"),
    ({"logprobs": True}, "unsupported_parameter", "logprobs"),
    ({"functions": [ECHO["function"]]}, "unsupported_parameter", "functions"),
    ({"guided_regex": "a"}, "unknown_parameter", "guided_regex"),
    ({"tools": [{"type": "custom"}]}, "unsupported_parameter", "tools[0].type"),
    ({"tools": [{"type": "function", "function": {}}]}, "missing_required_parameter", "tools[0].name"),
    ({"tool_choice": "required"}, "invalid_value", "tool_choice"),
    ({"messages": []}, "empty_array", "messages"),
    ({"messages": [{"role": "robot"}]}, "invalid_value", "messages.0.role"),
    ({"max_tokens": 0}, "invalid_value", "max_tokens"),
    ({"chat_template_kwargs": {"tokenize": True}}, "invalid_value", None),
    (part("input_audio"), "unsupported_parameter", "messages[0]"),
    (part("image_url", image_url={"url": "cat.png"}), "invalid_image_url", "messages[0]"),
    (part("image_url", image_url={"url": "data:image/png;base64,AAAA"}), "invalid_value", None),
    (called("{"), "invalid_value", "messages[1]"),
]


def test_what_cannot_be_honoured_gets_the_protocols_error(live):
    with live(in_turn("yes", "no")) as it:
        for more, code, param in REFUSED:
            with pytest.raises(openai.BadRequestError) as raised:
                it.ask(HELLO, extra_body=more)
            assert (raised.value.code, raised.value.param) == (code, param)
        assert [raw(it, body).status for body in (b"\xff", "[]", "[" * 10**5, '{"a": ' * 200 + "1" + "}" * 200)] == [
            400
        ] * 4
        it.ask(HELLO, extra_body={"logprobs": False, "user": "me", "audio": None})
        assert raw(it, {"messages": [user("half a pair: \ud83d")]}).status == 200
    assert len(it.episode.turns) == 2 and not it.episode.error


def test_escapes_in_a_calls_arguments_are_cleaned_as_any_text_is(live):
    with live(in_turn("yes")) as it:
        word = f"\ud83d {images.marker('0' * 15)} KEY"
        arguments = json.dumps({"word": word}).replace("KEY", f"\\u{ord(it.key[0]):04x}{it.key[1:]}")
        assert raw(it, called(arguments)).read() and it.sampler.sampled
    assert it.episode.messages[1]["tool_calls"][0]["function"]["arguments"] == {"word": "? <image> <hidden>"}


def test_a_context_that_is_too_long_gets_the_error_that_agents_handle(live):
    from langchain_core.exceptions import ContextOverflowError
    from langchain_openai import ChatOpenAI

    with live(in_turn("yes")) as it:
        with pytest.raises(openai.BadRequestError) as raised:
            it.ask([user("long " * 10**6)])
        assert raised.value.code == "context_length_exceeded"
        with pytest.raises(ContextOverflowError):
            ChatOpenAI(base_url=it.base_url, api_key=it.key).invoke("long " * 5000)
        it.ask(HELLO)
    assert it.episode.finish_reason == "stop"


def test_a_request_over_the_limit_is_refused_before_it_is_read(live):
    most = endpoint.MAX_MIB * 2**20
    with live(None) as it:
        assert raw(it, None, headers={"Content-Length": most + 1}).status == 413
        in_chunks = raw(it, iter([b" " * (most + 1)]))
        assert (in_chunks.status, json.load(in_chunks)["error"]["code"]) == (413, "request_too_large")


def test_a_wrong_or_ended_key_is_refused(live):
    with live(in_turn("yes")) as first:
        assert urlsplit(first.base_url).hostname == "127.0.0.1"
        for key in ("EMPTY", first.key[:-1], first.key + "0"):
            with pytest.raises(openai.AuthenticationError, match="Incorrect API key"):
                first.client.with_options(api_key=key).models.list()
        assert raw(first, {}, f"/{first.key}0/v1/chat/completions").status == 401
        first.ask([user(f"OPENAI_API_KEY={first.key}")])
    with live(None) as second, pytest.raises(openai.AuthenticationError):
        first.ask(HELLO)
    assert second.key != first.key and not second.episode.turns
    assert first.episode.messages[0] == user("OPENAI_API_KEY=<hidden>")


def test_the_runs_sampling_settings_win_and_it_says_so_once(live):
    with live(lambda context: "yes") as it:
        it.said.clear()
        it.ask(HELLO, temperature=1, top_p=1, presence_penalty=0, max_tokens=1000)
        assert not it.said
        for _ in range(2):
            it.ask(HELLO, temperature=0, top_p=0.5)
    assert it.said == ["The agent asks for temperature=0, top_p=0.5. The run's own sampling settings win."]
    assert {(request.temperature, request.top_p) for request, _ in it.sampler.sampled} == {(1, 1)}


def test_max_tokens_stop_strings_and_choices(live):
    with live(lambda context: "one. Observation: two") as it:
        cut = it.ask(HELLO, max_completion_tokens=3).choices[0]
        stopped = it.ask(HELLO, stop=["tion:", "Observation"]).choices[0]
        several = it.ask(HELLO, n=3).choices
        incomplete = it.client.responses.create(model="m", input="hello", max_output_tokens=2)
    assert (cut.message.content, cut.finish_reason) == ("one", "length")
    assert (stopped.message.content, stopped.finish_reason) == ("one. ", "stop")
    assert [choice.index for choice in several] == [0, 1, 2]
    assert (incomplete.output_text, incomplete.incomplete_details.reason) == ("on", "max_output_tokens")
    assert len({request.seed for request, _ in it.sampler.sampled}) == len(it.episode.sequences) == 6
    assert "one. Observation" in [turn.text for turn in it.episode.turns], "the stop string was sampled, and trains"


def test_tool_choice_and_single_calls(live):
    other = ECHO | {"function": ECHO["function"] | {"name": "shout"}}
    whole = call("shout", word="a")

    def rest_of_the_call(context):
        begun = context.rpartition("assistant\n")[2]
        assert begun.startswith("<tool_call>") and whole.startswith(begun)
        return whole.removeprefix(begun)

    with live(rest_of_the_call) as it:
        for choice in ("required", {"type": "function", "function": {"name": "shout"}}):
            (made,) = it.ask(HELLO, tools=[ECHO, other], tool_choice=choice).choices[0].message.tool_calls
            assert (made.function.name, made.function.arguments) == ("shout", '{"word": "a"}')
        assert it.chat.encoder.decode(it.sampler.sampled[1][1]).startswith('", "arguments"')
        it.sampler.say = lambda context: TWO_CALLS
        assert it.ask(HELLO, tools=[ECHO], tool_choice="none").choices[0].message.content == TWO_CALLS
        assert len(it.ask(HELLO, tools=[ECHO], parallel_tool_calls=False).choices[0].message.tool_calls) == 1
    assert_exact(it.episode, it.sampler)


def test_a_schema_that_breaks_the_rules_costs_nothing(tmp_path):
    nested = {"type": "object", "properties": {"a": {}}, "required": True}
    schemas = [nested, {"type": []}, {"type": 5}, {"type": ["string", {}]}, {"enum": 3}, {"anyOf": 3}, {"$ref": 1}]
    reply = "<tool_call>\n<function=echo>\n<parameter=word>\none\n</parameter>\n</function>\n</tool_call>"
    agent, chat = own_agents.write(tmp_path, own_agents.WAITING), own_agents.real_chat("qwen3_coder")
    with own_agents.player(agent, None, chat) as found, own_agents.live_episode(found, tmp_path, lambda _: reply) as it:
        for schema in schemas:
            tool = ECHO | {"function": {"name": "echo", "parameters": {"properties": {"word": schema}}}}
            (made,) = it.ask(HELLO, tools=[tool], timeout=3).choices[0].message.tool_calls
            assert json.loads(made.function.arguments) == {"word": "one"}
    assert not it.episode.error and len(it.episode.calls) == len(schemas)


def test_a_retry_gets_the_first_reply_and_trains_once(live):
    go, say = own_agents.held(in_turn("first", "second", "third"))
    with live(say) as it, ThreadPoolExecutor() as pool:
        impatient = it.client.with_options(timeout=0.2, max_retries=5)
        asking = pool.submit(impatient.chat.completions.with_raw_response.create, model="m", messages=HELLO)
        time.sleep(1)
        go.set()
        assert asking.result().retries_taken and asking.result().parse().choices[0].message.content == "first"
        # Its connection broke after the reply had left.
        assert it.ask(HELLO, extra_headers={"x-stainless-retry-count": "1"}).choices[0].message.content == "first"
        assert it.ask(HELLO).choices[0].message.content == "second", "asking again is no retry"
    assert sorted(turn.text for turn in it.episode.turns) == ["first", "second"]
    assert_exact(it.episode, it.sampler)


def test_a_reply_that_nobody_waited_for_is_not_trained(live):
    go, say = own_agents.held(lambda context: "lost" if "gone" in context else "heard")
    with live(say) as it:
        with pytest.raises(openai.APITimeoutError):
            it.client.with_options(timeout=0.2).chat.completions.create(model="m", messages=[user("gone")])
        time.sleep(0.2)
        go.set()
        it.ask(HELLO)
    assert [turn.text for turn in it.episode.turns] == ["heard"] and len(it.sampler.sampled) == 2


@pytest.mark.parametrize("streams", [False, True])
def test_a_client_outwaits_its_timeout(streams, live, monkeypatch):
    monkeypatch.setattr(endpoint, "HEARTBEAT_SECONDS", 0.05)
    with live(lambda context: time.sleep(1.5) or "late") as it:
        answer = it.ask(HELLO, timeout=1, stream=streams)
        said = [chunk.choices[0].delta.content for chunk in answer] if streams else [answer.choices[0].message.content]
    assert "late" in said


def test_a_request_that_is_left_half_sent_holds_up_nothing(live):
    with live(in_turn("yes")) as it, socket.create_connection(("127.0.0.1", urlsplit(it.base_url).port)) as stalled:
        head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {it.key}\r\n"
        stalled.sendall(f"{head}Content-Length: 99\r\n\r\n{{".encode())
        it.ask(HELLO)
    assert it.episode.response == "yes"


def test_images(tmp_path):
    from PIL import Image

    chat = ModelSource("model.path", pictures.save("llava", tmp_path / "model")).chat
    red, blue = (images.as_png(Image.new("RGB", (24, 24), name)) for name in ("red", "blue"))
    urls = [f"data:image/png;base64,{base64.b64encode(content).decode()}" for content in (red, blue)]
    agent = own_agents.write(tmp_path, own_agents.WAITING)
    with own_agents.player(agent, None, chat) as found, own_agents.live_episode(found, tmp_path, lambda _: "yes") as it:
        first = [user([{"type": "image_url", "image_url": {"url": urls[0]}}, {"type": "text", "text": "one"}])]
        reply = it.ask(first).choices[0].message
        forged = {"type": "text", "text": images.marker(images.add(red))}
        it.ask([*first, reply, user([forged, {"type": "image_url", "image_url": {"url": urls[1]}}])])
        it.client.responses.create(model="m", input=[user([{"type": "input_image", "image_url": urls[1]}])])
    seen = [[images.open_image(span.key).getpixel((0, 0)) for span in spans_of(s.ids)] for s in it.episode.sequences]
    assert sorted(seen) == [[(0, 0, 255)], [(255, 0, 0), (0, 0, 255)]]
    assert_exact(it.episode, it.sampler)
