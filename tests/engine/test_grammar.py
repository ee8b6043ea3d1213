import json
import re

import numpy as np
import pytest
from layerline.engine import Model, Sampling
from layerline.engine.errors import RequestError
from layerline.engine.grammar.lark import Lark
from layerline.engine.grammar.matcher import Matcher, TokenTable
from layerline.engine.loaded_model import LoadedModel
from layerline.engine.sampling.sampler import Sampler

END = 256
BYTES = TokenTable([bytes([byte]) for byte in range(256)] + [b""], [END])


def compiled(gbnf):
    lark = Lark()
    return lark.grammar(lark.gbnf(gbnf))


def accepts(gbnf, text):
    matcher = Matcher(BYTES, compiled(gbnf))
    for token in text.encode():
        if not matcher.allows(token):
            return False
        matcher.consume(token)
    return matcher.allows(END)


@pytest.mark.parametrize(
    ("gbnf", "good", "bad"),
    [
        ('root ::= [a-z]+ "ing"', ["singing", "king"], ["ing", "sin"]),
        (
            'root ::= Word (", " word){1,2}\nWord ::= "A"\nword ::= "b"',
            ["A, b", "A, b, b"],
            ["A", "A, A", "A, b, b, b"],
        ),
        ('root ::= "a" ws "b"  # a "comment\r\nws ::= | " " | "\\n" [ \\t]{0,2}', ["ab", "a\n\tb"], ["a  b"]),
        (r'root ::= [^"\\\x00-\x1F/]* "\u0041\"" [-+] [a-]', ['é日A"-a', 'A"+-'], ['\nA"-a', '/A"-a', 'A",a']),
        ('root ::= "(" root* ")" | .', ["(()(\n))", "😀"], ["((x", ""]),
        ('root ::=\n  (\n  "x" |\n  my-rule_2\n  )? "!"\nmy-rule_2 ::= [ぁ-ゟ]', ["!", "x!", "あ!"], ["xx!"]),
    ],
)
def test_gbnf_means_what_it_does_in_llama_cpp(gbnf, good, bad):
    assert [text for text in good + bad if accepts(gbnf, text)] == good


@pytest.mark.parametrize(
    ("gbnf", "phrase"),
    [
        ("", "does not define 'root'"),
        ("root ::= other", "does not define 'other'"),
        ('root ::= "a"\nb ::= "unclosed', "line 2"),
        ('root ::= ("a"', "still open"),
        ("root ::= *", "repetition"),
        ('root ::= "\\q"', "not an escape"),
        ("root ::= <[5]>", "tokens in <> are not supported"),
        ("root ::= [z-a]", "cannot be enforced"),
        ('root ::= "a"{5,2}', "cannot be enforced"),
        ("root ::= " + "(" * 99 + '"a"' + ")" * 99, "nest more than"),
        ("root ::= r0\n" + "".join(f"r{n} ::= r{n + 1}\n" for n in range(5000)), "more than 1000 rules"),
    ],
    ids=lambda value: value[:24],
)
def test_a_broken_grammar_is_refused_with_the_reason(gbnf, phrase):
    with pytest.raises(RequestError, match=re.escape(phrase)):
        compiled(gbnf)


def test_the_longest_chain_of_rules_does_not_overflow_the_stack():
    chain = "".join(f'r{n} ::= {"(" * 23}"a" r{n + 1}{")?" * 23}\n' for n in range(995))
    assert accepts(f'root ::= r0\n{chain}r995 ::= "b"', "aaa")


@pytest.mark.parametrize("temperature", [0, 1.5])
def test_the_quick_mask_draws_what_the_full_mask_does(smollm, temperature):
    model = LoadedModel(smollm)
    table, grammar = TokenTable(model.token_bytes(), [2]), compiled('root ::= ([^,]{1,30} "," [0-9]{2})+')

    class FullMask(Matcher):
        def mask(self, logits, needed):
            super().mask(logits, 0)

    def draw(kind):
        sampler = Sampler(Sampling(temperature=temperature, seed=3), [1], matcher=kind(table, grammar))
        return [sampler.sample(row) for row in np.random.default_rng(0).standard_normal((12, 49152), np.float32)]

    assert draw(Matcher) == draw(FullMask)


def test_a_real_model_follows_a_grammar_and_a_schema(smollm):
    schema = {
        "type": "object",
        "properties": {"name": {"type": "string", "maxLength": 20}, "age": {"type": "integer", "maximum": 99}},
        "required": ["name", "age"],
        "additionalProperties": False,
    }
    with Model(smollm) as model:
        verb = model.generate("Name a sport.", Sampling(seed=1), grammar='root ::= [a-z]{2,8} "ing"')
        person = model.generate("Invent a person, in JSON.", Sampling(seed=1), json_schema=schema)
    assert re.fullmatch("[a-z]{2,8}ing", verb.text)
    assert verb.finish_reason == person.finish_reason == "stop"
    assert {key: type(value) for key, value in json.loads(person.text).items()} == {"name": str, "age": int}


def test_a_grammar_that_grows_too_large_for_a_step_is_refused():
    lark = Lark()
    start = lark.gbnf('root ::= "' + "é" * 100_000 + '"')  # within the limit as it is given
    with pytest.raises(RequestError, match="come to over 384 KiB"):
        lark.grammar(start)


def follow(smollm, grammar, text, needed):
    model = LoadedModel(smollm)
    matcher, random = Matcher(TokenTable(model.token_bytes(), [2]), grammar), np.random.default_rng(0)
    for token in model.tokenizer.encode(text):
        matcher.mask(random.standard_normal(49152, np.float32), needed)
        matcher.consume(token)
    return matcher.allows(2)


@pytest.mark.parametrize("needed", [0, 1, 40])
def test_a_grammar_whose_tokens_cost_ever_more_is_stopped(smollm, needed):
    with pytest.raises(RequestError, match="too much work for each token"):
        follow(smollm, compiled('root ::= e "#"\ne ::= e e | [^#]'), "the quick brown fox " * 500, needed)


@pytest.mark.parametrize(
    "gbnf", ['root ::= [^#] root | "#"', 'root ::= (word " "?)+ "#"\nword ::= [a-z]+', 'root ::= .* "fox" .* "#"']
)
def test_an_ordinary_grammar_is_followed_for_a_long_answer(smollm, gbnf):
    assert follow(smollm, compiled(gbnf), "the quick brown fox " * 50 + "#", needed=40)
