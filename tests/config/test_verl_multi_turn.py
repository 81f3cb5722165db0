"""verl's tool agent, as `env.*`."""

import pytest

from tests.config.test_verl_command import A, dry_run, has, no_launcher, settings_of  # noqa: F401

M = f"{A}rollout.multi_turn."
LOOP = f"{A}rollout.agent.default_agent_loop"
TOOLS = f"{M}tool_config_path=tools.yaml"
AGENT = [f"{LOOP}=tool_agent", TOOLS]


def test_the_limits_default_to_verls():
    settings = settings_of(*AGENT, "data.max_prompt_length=100", "data.max_response_length=300")
    expected = {"env.tools": ["tools.yaml"], "env.max_turns": 1000, "env.max_calls_per_turn": 1}
    expected |= {"env.max_observation_length": 256, "env.observation_cut": "middle"}
    has(settings, expected | {"rollout.max_new_tokens": 300, "data.max_length": 400, "reward.rule": "verl"})


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("M.max_assistant_turns=5", {"env.max_turns": 5}),
        ("+M.max_turns=4", {"env.max_turns": 4}),
        ("M.max_user_turns=2", {"env.max_turns": 3}),
        ("M.max_user_turns=16 M.max_assistant_turns=16", {"env.max_turns": 16}),
        ("M.max_user_turns=1 M.max_assistant_turns=5", {"env.max_turns": 2}),
        ("M.max_user_turns=0 M.max_assistant_turns=0", {"env.max_turns": 1000}),
        ("M.max_assistant_turns=5000", {"env.max_turns": 1000}),
        ("M.format=hermes", {"env.verl_agent": "tool_agent", "env.hermes_calls": True}),
        ("M.format=qwen3_coder", {"env.hermes_calls": False}),
        ("env.response_template=glm.json", {"env.hermes_calls": False}),
        ("env.factory=e.py:Game", {"env.verl_agent": None, "reward.verl_manager": None}),
        ("M.tool_config_path=null env.agent=a.py:f", {"env.verl_agent": None, "reward.verl_manager": None}),
        ("M.max_parallel_calls=3", {"env.max_calls_per_turn": 3}),
        ("M.max_tool_response_length=9", {"env.max_observation_length": 9}),
        ("M.tool_response_truncate_side=left", {"env.observation_cut": "left"}),
        ("M.function_tool_path=f.py", {"env.tools": ["tools.yaml", "f.py"]}),
        ("M.function_tool_path=f.py M.tool_config_path=null", {"env.tools": ["f.py"]}),
        ("data.tool_config_path=tools.yaml", {"env.tools": ["tools.yaml"]}),
        ("M.enable=False", {"env.tools": ["tools.yaml"]}),
        ("M.tool_config_path=null env.factory=e.py:Game M.max_user_turns=2", {"env.tools": [], "env.max_turns": 3}),
    ],
)
def test_each_key_acts(line, expected):
    has(settings_of(*AGENT, *line.replace("M.", M).split()), expected)


@pytest.mark.parametrize(
    ("word", "notice"),
    [
        ("M.tool_response_truncate_side=right", "In 0.7 it is the part that is kept"),
        ("M.max_assistant_turns=5000", "at most 1000 replies"),
    ],
)
def test_what_differs_is_said(word, notice):
    assert notice in dry_run(*AGENT, word.replace("M.", M)).stderr


@pytest.mark.parametrize("more", [[], [f"{M}enable=True"]])
def test_without_the_default_agent_the_rows_decide(more):
    has(settings_of(TOOLS, *more), {"env.tools": ["tools.yaml"], "env.verl_agent": "single_turn_agent"})


def test_without_tools_it_is_the_single_turn_run():
    result = dry_run(f"{LOOP}=tool_agent", f"{M}enable=True", f"{M}max_user_turns=3")
    assert result.stdout == dry_run().stdout
    assert f"{LOOP} has no effect: no tools are named" in result.stderr
    assert f"left out: {M}enable, {M}max_user_turns." in result.stderr


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("M.interaction_config_path=i.yaml", "interaction_config_path=i.yaml asks for"),
        (f"{LOOP}=react", "default_agent_loop=react asks for"),
        ("A.rollout.agent.agent_loop_config_path=a.yaml", "agent_loop_config_path=a.yaml asks for"),
        ("M.use_inference_chat_template=True", "use_inference_chat_template=True asks for"),
        ("data.tool_config_path=other.yaml", "data.tool_config_path=other.yaml asks for"),
        ("+M.final_summary=True", "has the key"),
        ("M.tool_config_path=tools.json", "it takes a file that ends in .yaml or .yml"),
        ("M.max_user_turns=-1", "max_user_turns=-1: it takes a number of turns"),
        ("M.max_assistant_turns=many", "max_assistant_turns=many: it takes a whole number"),
        ("M.max_parallel_calls=0", f"env.max_calls_per_turn comes from {M}max_parallel_calls"),
    ],
)
def test_refusals(line, message):
    result = dry_run(*AGENT, *line.replace("M.", M).split())
    assert result.exit_code == 2
    assert message in result.stderr
