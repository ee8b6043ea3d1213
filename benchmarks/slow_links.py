"""Decode over three stages whose every link is delayed, plainly and with speculation."""

import argparse
import asyncio
import threading
import time
from contextlib import ExitStack, suppress
from statistics import median

from layerline.client import Client, Sampling
from layerline.engine.loaded_model import LoadedModel

from harness import Cluster, cluster, even_stages, free_address

TEXT = (
    "The harbour office opens at seven on weekdays and at nine on Saturdays. Visitors who arrive by boat must report "
    "to the harbour master before they leave the quay. Fresh water and electricity are available at every berth, and "
    "fuel is sold at the north end of the pier. Dogs must be kept on a lead. Swimming is not allowed anywhere inside "
    "the harbour wall, because the ferry turns there several times a day. Please take your rubbish to the bins behind "
    "the office, and keep the noise down after ten in the evening."
)
GREEDY, SAMPLED = Sampling(temperature=0), Sampling(seed=1)
CHAT = [
    "Why is the sky blue? Explain it to a ten-year-old.",
    "I have a job interview tomorrow and I am nervous. What should I do tonight?",
    "Plan a weekend in Rome for two people on a small budget.",
]
CODE = [
    "Write a Python function that merges two sorted lists, and explain how it works.",
    "Write a JavaScript class for a least-recently-used cache.",
    "Write a C function that counts the words in a string.",
]
PROMPTS = {
    "editing": ([f"Repeat this text word for word, but write 'port' for 'harbour':\n\n{TEXT}"], GREEDY),
    "inventing": (["Tell a surprising story."], Sampling(temperature=1.2, seed=1)),
    "chat": (CHAT, GREEDY),
    "code": (CODE, GREEDY),
    "chat-sampled": (CHAT, SAMPLED),
    "code-sampled": (CODE, SAMPLED),
}
DELAYED_HOST = "127.0.0.2"  # what reaches a port there is passed on, late, to the same port of 127.0.0.1


async def relay(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, delay: float) -> None:
    queue: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue()

    async def deliver() -> None:
        while (item := await queue.get())[1]:
            await asyncio.sleep(item[0] - time.perf_counter())
            writer.write(item[1])
        writer.close()

    delivery = asyncio.create_task(deliver())
    with suppress(OSError):
        while data := await reader.read(1 << 20):
            queue.put_nowait((time.perf_counter() + delay, data))
    queue.put_nowait((0, b""))
    await delivery


def delayed(address: str, delay: float, loop: asyncio.AbstractEventLoop) -> str:
    host, port = address.split(":")

    async def connect(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError):
            far_reader, far_writer = await asyncio.open_connection(host, port)
            await asyncio.gather(relay(reader, far_writer, delay), relay(far_reader, writer, delay))

    asyncio.run_coroutine_threadsafe(asyncio.start_server(connect, DELAYED_HOST, port), loop).result()
    return f"{DELAYED_HOST}:{port}"


def start(cleanup: ExitStack, model: LoadedModel, delay: float, threads: int, **keys: object) -> Cluster:
    loop, control = asyncio.new_event_loop(), free_address()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    flags, stages = ("--control-port", control.split(":")[1]), even_stages(model.family, 3)
    running = cleanup.enter_context(
        cluster(model.file.path, 0, "cpu", threads, flags=flags, stages=stages, context=512, **keys)
    )
    delayed(control, delay, loop)
    coordinator = delayed(running.address, delay, loop)
    for index in range(3):
        listen = free_address()
        places = "--coordinator", coordinator, "--listen", listen, "--advertise", delayed(listen, delay, loop)
        running.add_worker(
            f"w{index}", "--backend", "cpu", "--threads", threads, "--local-copy", model.file.path, *places
        )
    running.wait_for(lambda served: served["ready"])
    return running


def timed(client: Client, prompt: str, sampling: Sampling, tokens: int) -> tuple[float, list[int]]:
    """(the seconds after the first token, the answer)"""
    answer = client.generate(prompt, sampling, max_tokens=tokens, ignore_end=True)
    return (tokens - 1) / answer.decode_tokens_per_s, answer.tokens


def rates(clusters: list[Cluster], name: str, tokens: int) -> list[float]:
    """Tokens a second of each cluster, over all prompts of that name. The clusters take turns."""
    prompts, sampling = PROMPTS[name]
    turns = [[timed(one.client, prompt, sampling, tokens) for one in clusters] for prompt in prompts]
    assert all(plain[1] == drafting[1] for plain, drafting in turns), "drafting changed an answer"
    return [len(prompts) * (tokens - 1) / sum(seconds for seconds, _ in own) for own in zip(*turns, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--delays", type=float, nargs="+", default=[0, 1, 10], help="milliseconds, one way")
    parser.add_argument("--draft", default="auto")
    parser.add_argument("--prompts", nargs="+", choices=PROMPTS, default=["editing", "inventing"])
    parser.add_argument("--tokens", type=int, default=110)
    parser.add_argument("--threads", type=int, default=1, help="of each stage")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    model = LoadedModel.open(options.model)
    print("| Delay, ms | Prompt | Plain | With drafts | Ratio | Accepted |\n|---|---|---|---|---|---|")
    for delay in options.delays:
        with ExitStack() as cleanup:
            clusters = [
                start(cleanup, model, delay / 1000, options.threads, draft=draft) for draft in ("none", options.draft)
            ]
            for name in options.prompts:
                before = clusters[1].model()
                rounds = [rates(clusters, name, options.tokens) for _ in range(options.rounds)]
                plain, drafting = map(median, zip(*rounds, strict=True))
                ratio, after = median(second / first for first, second in rounds), clusters[1].model()
                accepted = " of ".join(str(after[key] - before[key]) for key in ("accepted_guesses", "guessed_tokens"))
                print(f"| {delay:g} | {name} | {plain:.1f} | {drafting:.1f} | {ratio:.2f} | {accepted} |", flush=True)


if __name__ == "__main__":
    main()
