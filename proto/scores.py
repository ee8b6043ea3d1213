"""Log-probabilities, which travel in one form from the last stage to the client."""

from collections.abc import Sequence

from .coordinator_pb2 import Scores


def pack_scores(logprob: float, top: Sequence[tuple[int, float]]) -> Scores:
    return Scores(logprob=logprob, top_tokens=[token for token, _ in top], top_logprobs=[value for _, value in top])


def unpack_scores(scores: Scores) -> tuple[float, list[tuple[int, float]]]:
    return scores.logprob, list(zip(scores.top_tokens, scores.top_logprobs, strict=True))
