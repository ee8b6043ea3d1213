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
PROMPTS = {
    "editing": (f"Repeat this text word for word, but write 'port' for 'harbour':\n\n{TEXT}", Sampling(temperature=0)),
    "inventing": ("Tell a surprising story.", Sampling(temperature=1.2, seed=1)),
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


def start(cleanup: ExitStack, model: LoadedModel, delay: float, **keys: object) -> Cluster:
    loop, control = asyncio.new_event_loop(), free_address()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    flags, stages = ("--control-port", control.split(":")[1]), even_stages(model.family, 3)
    running = cleanup.enter_context(
        cluster(model.file.path, 0, "cpu", 1, flags=flags, stages=stages, context=512, **keys)
    )
    delayed(control, delay, loop)
    coordinator = delayed(running.address, delay, loop)
    for index in range(3):
        listen = free_address()
        places = "--coordinator", coordinator, "--listen", listen, "--advertise", delayed(listen, delay, loop)
        running.add_worker(f"w{index}", "--backend", "cpu", "--local-copy", model.file.path, *places)
    running.wait_for(lambda served: served["ready"])
    return running


def timed(client: Client, name: str) -> tuple[float, list[int]]:
    answer = client.generate(*PROMPTS[name], max_tokens=110, ignore_end=True)
    return answer.decode_tokens_per_s, answer.tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--delays", type=float, nargs="+", default=[0, 1, 10], help="milliseconds, one way")
    parser.add_argument("--draft", default="ngram")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    model = LoadedModel.open(options.model)
    print("| Delay, ms | Prompt | Plain | With drafts | Ratio |\n|---|---|---|---|---|")
    for delay in options.delays:
        with ExitStack() as cleanup:
            clusters = [start(cleanup, model, delay / 1000, **keys) for keys in ({}, {"draft": options.draft})]
            for name in PROMPTS:
                rounds = [[timed(one.client, name) for one in clusters] for _ in range(options.rounds)]
                assert all(plain[1] == drafting[1] for plain, drafting in rounds), "drafting changed an answer"
                plain, drafting = (median(rate for rate, _ in column) for column in zip(*rounds, strict=True))
                ratio = median(second[0] / first[0] for first, second in rounds)
                print(f"| {delay:g} | {name} | {plain:.1f} | {drafting:.1f} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    main()
