"""What `draft: auto` costs where its guesses fail: random weights and prompts, against `draft: none`, taking turns."""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from layerline.client import Client, Sampling
from layerline.engine.loaded_model import LoadedModel

from harness import cluster, even_stages, random_prompt

PREFILL_TOKENS = 1024


def timed(client: Client, prompts: list[list[int]], tokens: int, seed: int) -> tuple[float, list[list[int]]]:
    def answer(prompt: list[int]) -> list[int]:
        return client.generate(prompt, Sampling(temperature=1.2, seed=seed), max_tokens=tokens, ignore_end=True).tokens

    with ThreadPoolExecutor(len(prompts)) as pool:
        started = time.perf_counter()
        answers = list(pool.map(answer, prompts))
        return time.perf_counter() - started, answers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="synthetic:qwen3.5-0.8b-mtp:Q4_K_M")
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--streams", type=int, nargs="+", default=[1])
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--seconds", type=float, default=30, help="for each number of streams; a third for prompts")
    options = parser.parse_args()
    model, context = LoadedModel.open(options.model), PREFILL_TOKENS + options.tokens
    keys = {"context": context, "cache_tokens": context + max(options.streams) * (options.tokens + 160)}
    keys |= {"stages": even_stages(model.family, options.workers)}
    cases = [(f"{streams} streams", streams, 16, options.tokens, options.seconds) for streams in options.streams]
    cases.append(("prompts", 1, PREFILL_TOKENS, 1, options.seconds / 3))
    with ExitStack() as cleanup:
        settings = model.file.path, options.workers, options.backend, options.threads
        clusters = [cleanup.enter_context(cluster(*settings, draft=draft, **keys)) for draft in ("none", "auto")]
        print(
            "| Case | Turns | none, tok/s | auto, tok/s | Loss | Accepted | Same text |\n|---|---|---|---|---|---|---|"
        )
        for name, streams, length, tokens, limit in cases:
            for one in clusters:  # a GPU records each size of step when it first meets it
                timed(one.client, [random_prompt(length) for _ in range(streams)], min(tokens, 64), 0)
            before, seconds, turns, is_same = clusters[1].model(), [0.0, 0.0], 0, True
            while sum(seconds) < limit or turns % 2:
                prompts, answers = [random_prompt(length) for _ in range(streams)], []
                for at in (1, 0) if turns % 2 else (0, 1):
                    taken, answer = timed(clusters[at].client, prompts, tokens, turns)
                    seconds[at] += taken
                    answers.append(answer)
                turns, is_same = turns + 1, is_same and answers[0] == answers[1]
            after = clusters[1].model()
            accepted = " of ".join(str(after[key] - before[key]) for key in ("accepted_guesses", "guessed_tokens"))
            plain, auto = (turns * streams * max(length, tokens) / total for total in seconds)
            figures = f"{plain:.1f} | {auto:.1f} | {1 - auto / plain:.1%}"
            print(f"| {name} | {turns} | {figures} | {accepted} | {'yes' if is_same else 'no'} |", flush=True)


if __name__ == "__main__":
    main()
