"""Runs a retrieval job with LangChain: three models in one fleet file, each on two stages, embed, rerank and answer.

python tests/real_langchain.py PYTHON     # of an environment with langchain-openai and langchain-cohere
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from layerline.engine.files.sources import resolve_model

from support.processes import Processes, eventually, free_address, pinned

MODELS = {
    "embedder": ("sentence-transformers/all-MiniLM-L6-v2", pinned(a="0-2", b="3-5")),
    "reranker": ("cross-encoder/ms-marco-MiniLM-L6-v2", pinned(a="0-2", b="3-5")),
    "local": ("HuggingFaceTB/SmolLM2-135M-Instruct", pinned(a="0-14", b="15-29")),
}
NOTES = [
    "The lighthouse on Skarn Island was painted green in 1987.",
    "The lighthouse keeper on Skarn Island has a dog named Biscuit.",
    "The ferry to Skarn Island leaves at 7:40 every morning.",
    "Sourdough needs a starter, flour, water and salt.",
    "The library closes early on Thursdays.",
    "A café in Zürich serves crème brûlée.",
    "Compilers turn source code into machine code.",
    "The harbour master's cat is called Admiral.",
]
QUESTIONS = {  # each with its note, and a word of the answer
    "What is the name of the lighthouse keeper's dog?": (1, "Biscuit"),
    "What colour was the lighthouse painted?": (0, "green"),
    "When does the ferry leave?": (2, "7:40"),
}
JOB = """
import json, sys
import cohere
from langchain_cohere import CohereRerank
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import ChatOpenAI, OpenAIEmbeddings

url, notes, questions = json.load(sys.stdin)
embedder = OpenAIEmbeddings(model="embedder", base_url=f"{url}/v1", api_key="unused", check_embedding_ctx_length=False)
reranker = CohereRerank(model="reranker", client=cohere.ClientV2("unused", base_url=url), top_n=1)
chat = ChatOpenAI(model="local", base_url=f"{url}/v1", api_key="unused", temperature=0, max_tokens=40)

store = InMemoryVectorStore.from_texts(notes, embedder)
for question in questions:
    (best,) = reranker.compress_documents(store.similarity_search(question, k=4), question)
    print(json.dumps([best.page_content, chat.invoke(f"{best.page_content}\\n\\n{question}").content]))
"""

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name, Processes(Path(name), shows_logs=False) as processes:
        models = [
            {"source": str(resolve_model(source)), "name": name, "stages": stages}
            for name, (source, stages) in MODELS.items()
        ]
        processes.coordinator("", "--http", address := free_address(), fleet={"models": models})
        for worker in "ab":
            processes.worker(worker)
        eventually(lambda: all(model["ready"] and len(model["stages"]) == 2 for model in processes.status()["models"]))
        eventually(lambda: "Serving OpenAI" in processes.log("coordinator"))
        given = json.dumps([f"http://{address}", NOTES, list(QUESTIONS)])
        lines = subprocess.check_output([sys.argv[1], "-c", JOB], input=given, text=True).splitlines()
    for (question, (index, word)), (note, answer) in zip(QUESTIONS.items(), map(json.loads, lines), strict=True):
        print(f"{question}\n  found: {note}\n  answer: {answer}")
        assert note == NOTES[index] and word in answer
