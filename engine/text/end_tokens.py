"""Which control tokens end a turn, by their spellings. Files often name only one of them."""

from collections.abc import Collection

END_SPELLINGS = {
    "<|eot_id|>",
    "<|eom_id|>",
    "<|eot|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|endoftext|>",
    "<|end|>",
    "<end_of_turn>",
    "<|end_of_turn|>",
    "<turn|>",
    "<|tool_response>",  # Gemma 4 writes it after its calls, and waits
    "<EOT>",
    "[EOT]",
    "[EOS]",
    "[e~[",
    "<｜end▁of▁sentence｜>",
}
AMBIGUOUS_ENDS = {"</s>", "<eos>"}  # in Qwen's and Gemma's vocabularies, </s> is the HTML tag

# These end an answer and a tool call, in a vocabulary that has both.
_HARMONY_PAIRS = {"<|return|>", "<|call|>"}, {"<|flush|>", "<|calls|>"}  # gpt-oss's, Solar's
_MUSE_MARKERS = {"<|eom|>", "<|eot|>", "<|message|>"}
_GLM_PAIR = {"<|user|>", "<|observation|>"}


def ending_spellings(controls: Collection[str]) -> set[str]:
    """Those of a vocabulary's control tokens that end a turn, unless `continuing_spellings` has them."""
    pairs = (pair for pair in (*_HARMONY_PAIRS, _GLM_PAIR) if pair.issubset(controls))
    return (END_SPELLINGS | AMBIGUOUS_ENDS).intersection(controls).union(*pairs)


def continuing_spellings(controls: Collection[str]) -> set[str]:
    """Those that never do, whatever the file says. They part the messages of one turn, in Harmony and in Muse."""
    is_harmony = any(pair.issubset(controls) for pair in _HARMONY_PAIRS)
    return {"<|end|>"} if is_harmony else {"<|eom|>"} if _MUSE_MARKERS.issubset(controls) else set()
