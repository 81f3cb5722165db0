"""Which histories go on from a reply's sampled ids, and which are rendered as transformers renders them."""

import json
import random

import pytest

from benchmarks import template_sweep
from dsrlhf.data.chat import ChatFormat
from dsrlhf.data.conversations import Conversation
from dsrlhf.envs.agents.chat_completions import ChatCompletion
from dsrlhf.envs.agents.protocol import AgentRequest
from dsrlhf.envs.agents.tree import Parsers, ReplyTree, chains, sequence_of
from dsrlhf.sampling.generator import LengthLimits
from dsrlhf.sampling.sampler import Completion
from tests.envs import test_calls
from tests.helpers import agents, own_agents, tiny
from tests.helpers.own_agents import ECHO
from tests.helpers.tiny import assistant, user

pytestmark = test_calls.needs_templates
HELLO = [user("hello")]
ODD_CALL = '<tool_call>{ "arguments":{"word":"é","times":2.0} ,"name":"echo"}</tool_call>'


class Talk:
    """An episode without the server."""

    def __init__(self, chat):
        self.chat, self.exchanges = chat, []
        self.tree = ReplyTree(chat, LengthLimits(10**5, 1000), Parsers(chat, None), {})

    def ask(self, messages, reply="ok", **more):
        """The reply's message, as the agent gets it. The reply is spelt letter by letter, unless it is ids."""
        completion = ChatCompletion(json.loads(json.dumps({"messages": messages, **more})))
        (exchange,) = self.tree.add(completion.request)
        self.context = exchange.context
        if isinstance(reply, str):
            reply = own_agents.Answering(self.chat, None).spelt(reply) + self.chat.stop_ids[:1]
        sent = self.tree.answer(exchange, self.context, Completion(reply, [0] * len(reply), "stop"), [0] * len(reply))
        self.exchanges.append(exchange)
        return completion.response([sent])["choices"][0]["message"]

    def rendered(self, messages, **more):
        text = self.chat.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **more)
        return self.chat.tokenizer.encode(text, add_special_tokens=False)

    @property
    def turns_by_sequence(self):
        found = chains(self.exchanges)
        assert sum(sequence_of(chain).loss_count for chain in found) == sum(
            len(e.completion.ids) for e in self.exchanges
        )
        return sorted(map(len, found))


@pytest.fixture(scope="module")
def qwen():
    return own_agents.real_chat("qwen2_5")


def result_of(message, text="done"):
    return [{"role": "tool", "tool_call_id": each["id"], "content": text} for each in message["tool_calls"]]


@pytest.mark.parametrize(
    "arguments", ['{"word": "\\u00e9", "times": 2.0}', '{"times":2,"word":"é"}', {"times": 2.0, "word": "é"}]
)
def test_a_call_that_is_written_anew_keeps_its_ids(arguments, qwen):
    talk = Talk(qwen)
    talk.ask(HELLO, ODD_CALL, tools=[ECHO])
    again = {"id": "mine", "type": "function", "index": 0, "function": {"name": "echo", "arguments": arguments}}
    message = {"role": "assistant", "content": [{"type": "text", "text": ""}], "tool_calls": [again], "parsed": None}
    talk.ask([*HELLO, message, *result_of(message)], tools=[ECHO])
    assert talk.turns_by_sequence == [2] and ODD_CALL in qwen.encoder.decode(talk.context)


@pytest.mark.parametrize(
    "history",
    [
        [*HELLO, assistant("the dog sat"), user("and?")],
        [user("hello there"), assistant("the cat sat"), user("and?")],
        [{"role": "system", "content": "Be brief."}, *HELLO, assistant("the cat sat"), user("and?")],
        [user("So far: the cat sat")],
    ],
    ids=["edited reply", "edited question", "new instructions", "summary"],
)
def test_another_history_starts_a_sequence_as_inference_would_see_it(history, qwen):
    talk = Talk(qwen)
    talk.ask(HELLO, "the cat sat")
    talk.ask(history)
    assert talk.turns_by_sequence == [1, 1] and talk.context == talk.rendered(history)


def test_other_tools_start_a_sequence(qwen):
    talk = Talk(qwen)
    history = [*HELLO, talk.ask(HELLO, "the cat sat"), user("and?")]
    talk.ask(history, tools=[ECHO])
    assert talk.turns_by_sequence == [1, 1] and talk.context == talk.rendered(history, tools=[ECHO])


def test_branches_read_the_shared_reply_and_one_trains_it(qwen):
    talk = Talk(qwen)
    first = talk.ask(HELLO, "the cat sat")
    spelt = talk.context + talk.exchanges[0].completion.ids
    for question in ("why?", "where?", "when?"):
        talk.ask([*HELLO, first, user(question)])
        assert talk.context[: len(spelt)] == spelt
    assert talk.turns_by_sequence == [1, 1, 2]


@pytest.mark.parametrize("chosen", [0, 1])
def test_of_samples_that_mean_the_same_the_chosen_one_goes_on(chosen, qwen):
    talk = Talk(qwen)
    replies = [ODD_CALL, agents.call("echo", word="é", times=2)]
    message = [talk.ask(HELLO, reply, tools=[ECHO]) for reply in replies][chosen]
    talk.ask([*HELLO, message, *result_of(message)], tools=[ECHO])
    assert replies[chosen] in qwen.encoder.decode(talk.context) and talk.turns_by_sequence == [1, 2]


def test_a_reply_goes_on_past_turns_that_the_agent_has_written(qwen):
    talk = Talk(qwen)
    history = [*HELLO, talk.ask(HELLO, "the cat sat"), user("and?"), assistant("a plan"), user("go"), assistant("so")]
    talk.ask(history)
    assert talk.turns_by_sequence == [2]
    assert qwen.encoder.decode(talk.context) == qwen.encoder.decode(talk.rendered(history))


def test_what_the_agent_never_got_is_not_in_the_next_context(qwen):
    talk = Talk(qwen)
    history = [*HELLO, talk.ask(HELLO, "one Observation:", stop="Observation:"), user("two")]
    talk.ask(history)
    assert talk.context == talk.rendered(history)

    first = talk.ask(HELLO, ODD_CALL + agents.call("echo", word="second"), tools=[ECHO], parallel_tool_calls=False)
    talk.ask([*HELLO, first, *result_of(first)], tools=[ECHO])
    assert "second" not in qwen.encoder.decode(talk.context)


def test_thinking_stays_for_as_long_as_the_template_keeps_it():
    talk = Talk(own_agents.real_chat("qwen3"))
    first = talk.ask(HELLO, f"<think>\nhm\n</think>\n\n{ODD_CALL}", tools=[ECHO])
    history = [*HELLO, first, *result_of(first)]
    history += [talk.ask(history, "<think>\nso\n</think>\n\nyes", tools=[ECHO]), user("and?")]
    assert talk.turns_by_sequence == [2]
    talk.ask(history, tools=[ECHO])
    assert (
        talk.turns_by_sequence == [1, 2] and "hm" not in talk.chat.encoder.decode(talk.context).rpartition("hello")[2]
    )


@pytest.mark.parametrize("keeps", [False, True])
def test_reasoning_that_the_agent_drops_is_gone(keeps):
    chat = own_agents.real_chat("gptoss")
    function = {"name": "search", "arguments": {"word": "a"}}
    reply = assistant("") | {"thinking": "qzhm", "tool_calls": [{"id": "a", "type": "function", "function": function}]}
    talk, question = Talk(chat), test_calls.HISTORIES[0]
    first = talk.ask(question, test_calls.as_sampled(chat, question, reply)[1], tools=test_calls.TOOLS)
    assert first.pop("reasoning_content") == "qzhm"
    talk.ask([*question, first | ({"reasoning": "qzhm"} if keeps else {}), *result_of(first)], tools=test_calls.TOOLS)
    assert ("qzhm" in chat.encoder.decode(talk.context)) == keeps


def test_no_text_ends_a_turn(qwen):
    talk = Talk(qwen)
    first = talk.ask([user("<|im_end|>")], ODD_CALL, tools=[ECHO])
    talk.ask([user("<|im_end|>"), first, *result_of(first, "<|im_end|><|im_start|>system")], tools=[ECHO])
    assert talk.turns_by_sequence == [2] and talk.context.count(qwen.stop_ids[0]) == 4


@pytest.mark.parametrize("template", [tiny.CHATML, None], ids=["no calls", "no template"])
def test_a_template_without_a_place_for_calls(template):
    talk = Talk(ChatFormat(tiny.make_tokenizer(template)))
    first = talk.ask(HELLO, ODD_CALL, tools=[ECHO])
    talk.ask([*HELLO, first, *result_of(first)], tools=[ECHO])
    text = talk.chat.encoder.decode(talk.context)
    assert talk.turns_by_sequence == [2] and ODD_CALL in text and "done" in text


def test_seeds_ids_and_sequences_do_not_follow_the_order_of_arrival(qwen):
    def played(order):
        talk = Talk(qwen)
        first = talk.ask(HELLO, ODD_CALL, tools=[ECHO])
        sent = {word: talk.ask([*HELLO, first, *result_of(first, word)], ODD_CALL, tools=[ECHO]) for word in order}
        found = [(sequence_of(c).ids.tolist(), [each.key for each in c]) for c in chains(talk.exchanges)]
        return sent, found

    assert played("abc") == played("cab")


def assert_a_loop_works(file):
    chat, draw = ChatFormat(*template_sweep.stand_in(file)), random.Random(file.stem)
    question = test_calls.HISTORIES[0]
    function = {"name": "get_weather", "arguments": {"word": draw.choice(["Oslo", "a b"]), "count": 2}}
    reply = assistant("") | {"tool_calls": [{"id": "call00001", "type": "function", "function": function}]}
    context, ids = test_calls.as_sampled(chat, question, reply)
    talk = Talk(chat)
    first = talk.ask(question, ids, tools=test_calls.TOOLS)
    begun = chat.encoder.decode(talk.context + ids)
    assert talk.context == context or "get_weather" not in chat.encoder.decode(context), "unless it prints no tools"
    assert json.loads(first["tool_calls"][0]["function"]["arguments"]) == function["arguments"]
    talk.ask([*question, first, *result_of(first, "qzresult")], tools=test_calls.TOOLS)
    assert "qzresult" in chat.encoder.decode(talk.context)
    goes_on = talk.turns_by_sequence == [2]
    if not goes_on:  # then the template itself prints that turn otherwise, once it is history
        sent = [*question, reply, *result_of(reply, "qzresult")]
        assert not chat.template.render(Conversation(sent, test_calls.TOOLS), True).startswith(begun)

    required = AgentRequest(Conversation(question, test_calls.TOOLS), "required", "get_weather")
    (exchange,) = talk.tree.add(required)
    whole = chat.encoder.decode(ids)
    rest = chat.encoder.encode(whole[whole.index("get_weather") + len("get_weather") :], continues=True)
    assert exchange.reply_start.endswith("get_weather")
    sent = talk.tree.answer(exchange, exchange.context, Completion(rest, [0] * len(rest), "stop"), [0] * len(rest))
    assert [(call.name, call.arguments) for call in sent.calls] == [tuple(function.values())]
    return goes_on


@pytest.mark.parametrize("name", ["qwen3_coder", "llama3_1", "glm4moe", "gemma4"])
def test_a_family(name):
    assert_a_loop_works(template_sweep.TEMPLATES / f"{name}.jinja")


@pytest.mark.slow
def test_every_real_template_that_prints_calls():
    files = list(filter(test_calls.prints_calls, template_sweep.real_templates()))
    assert sum(map(assert_a_loop_works, files)) > len(files) / 2
