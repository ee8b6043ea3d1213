"""Runs real agents against a scripted model on two stages, set up as docs/clients.md says.

    npm install --prefix DIR @anthropic-ai/claude-code @openai/codex opencode-ai ai @ai-sdk/openai zod
    unshare --net sh -c 'ip link set lo up && PATH=DIR/node_modules/.bin:$PATH python tests/real_agents.py'

Each reads a file with a tool, answers, and is then resumed for a second turn.
"""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

from support.processes import Processes
from support.scripted_cluster import ScriptedCluster, xml_call

SECRET, CONTEXT = "quince-4711", 1 << 18  # a token is a byte
FIRST, SECOND = "Read note.txt", "Thanks, once more"


def claude(url, home, work):
    environment = {
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_API_KEY": "unused",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    }
    turns = ["claude", "-p", FIRST], ["claude", "-p", "--continue", SECOND]
    return environment, turns, xml_call("Read", limit=5, file_path=str(work / "note.txt"))


def codex(url, home, work):
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(
        f'model = "m"\nmodel_provider = "layerline"\ncheck_for_update_on_startup = false\n'
        f'sandbox_mode = "read-only"\n[analytics]\nenabled = false\n'
        f'[model_providers.layerline]\nname = "Layerline"\nbase_url = "{url}/v1"\n'
    )
    turns = ["codex", "exec", FIRST], ["codex", "exec", "resume", "--last", SECOND]
    return {}, turns, xml_call("exec_command", cmd="cat note.txt")


def opencode(url, home, work):
    provider = {"npm": "@ai-sdk/openai-compatible", "options": {"baseURL": f"{url}/v1"}, "models": {"m": {}}}
    settings = {"model": "layerline/m", "provider": {"layerline": provider}, "autoupdate": False, "share": "disabled"}
    (work / "opencode.json").write_text(json.dumps(settings))
    turns = ["opencode", "run", "--title", "t", FIRST], ["opencode", "run", "--continue", SECOND]
    call = xml_call("read", limit=5, filePath=str(work / "note.txt"))
    return {"OPENCODE_DISABLE_MODELS_FETCH": "1", "OPENCODE_DISABLE_DEFAULT_PLUGINS": "1"}, turns, call


_AI_SDK = """
import { createOpenAI } from "@ai-sdk/openai";
import { generateText, stepCountIs, tool } from "ai";
import fs from "node:fs";
import { z } from "zod";
const model = createOpenAI({ baseURL: process.env.URL, apiKey: "unused" })("m");
const execute = ({ path }) => fs.readFileSync(path, "utf8");
const tools = { read: tool({ inputSchema: z.object({ path: z.string() }), execute }) };
const messages = fs.existsSync("turns") ? JSON.parse(fs.readFileSync("turns")) : [];
messages.push({ role: "user", content: process.argv[2] });
const { text, response } = await generateText({ model, messages, tools, stopWhen: stepCountIs(3) });
fs.writeFileSync("turns", JSON.stringify([...messages, ...response.messages]));
console.log(text);
"""


def ai_sdk(url, home, work):
    (work / "node_modules").symlink_to(Path(shutil.which("codex")).parents[1])
    (work / "agent.mjs").write_text(_AI_SDK)
    return (
        {"URL": f"{url}/v1"},
        [["node", "agent.mjs", one] for one in (FIRST, SECOND)],
        xml_call("read", path="note.txt"),
    )


def tokens(url):
    text = urllib.request.urlopen(f"{url}/metrics").read().decode()
    counts = {kind: float(count) for kind, count in re.findall(r'_tokens_total\{kind="(\w+)".*\} (\S+)', text)}
    return counts.get("prompt", 0), counts.get("cached", 0)


def check(agent, cluster, folder):
    (home := folder / "home").mkdir(parents=True)
    (work := folder / "work").mkdir()
    subprocess.run(["git", "init", "--quiet", work], check=True)
    (work / "note.txt").write_text(SECRET)
    environment, turns, call = agent(cluster.url, home, work)
    environment |= {"HOME": str(home), "PATH": os.environ["PATH"], "PWD": str(work)}
    cluster.say(call, [(SECOND, "Second answer."), (SECRET, "First answer.")])
    for command, answer in zip(turns, ("First answer.", "Second answer."), strict=True):
        before = tokens(cluster.url)
        result = subprocess.run(
            command, cwd=work, env=environment, input="", capture_output=True, text=True, timeout=150
        )
        assert result.returncode == 0 and answer in result.stdout, result
        prompt, cached = (now - then for now, then in zip(tokens(cluster.url), before, strict=True))
        print(f"{agent.__name__}: {answer} {cached:.0f} of {prompt:.0f} prompt tokens were cached", flush=True)
    assert cached > 0.9 * prompt


if __name__ == "__main__":
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run this where there is only loopback"
    with tempfile.TemporaryDirectory() as folder, Processes(Path(folder), shows_logs=False) as processes:
        cluster = ScriptedCluster(processes, "Qwen3-Coder", CONTEXT, aliases=["claude-*"])
        for agent in claude, codex, opencode, ai_sdk:
            if agent.__name__ in sys.argv[1:] or not sys.argv[1:]:
                check(agent, cluster, Path(folder, agent.__name__))
