"""Embed a stream of documents, with the model loaded once per worker.

pip install sentence-transformers
python embeddings.py
"""

import uuid
from collections import Counter, defaultdict

import moorage

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
DOCUMENTS = 600
TOPICS = (
    "the bread needs more flour and a hotter oven",
    "the striker scored twice in the second half",
    "the telescope found a planet around a distant star",
)


def documents():
    """Stands for a source that is too large for memory."""
    for number in range(DOCUMENTS):
        yield f"Note {number}: {TOPICS[number % len(TOPICS)]}."


def load_model():
    """The model, and a mark that tells this load from any other."""
    from sentence_transformers import SentenceTransformer

    device = "cuda" if moorage.context().gpu else "cpu"
    return SentenceTransformer(MODEL, device=device), uuid.uuid4()


def embed(text):
    context = moorage.context()
    model, load = context.resident(MODEL, load_model)
    return model.encode(text, normalize_embeddings=True), context.worker_id, load


def main():
    counts, loads = Counter(), defaultdict(set)
    with moorage.local(workers=2) as client:
        # These jobs prefer a runner that already holds the model.
        embedder = client.options(resident=MODEL)
        question = embedder.submit(embed, "astronomy")

        # Each job embeds 20 documents, and the stream is read at most 4 jobs ahead.
        results = embedder.map(embed, documents(), chunksize=20, buffersize=4)
        query, _, _ = question.result()
        matches = []
        for number, (vector, worker, load) in enumerate(results):
            counts[worker] += 1
            loads[worker].add(load)
            if vector @ query > 0.25:
                matches.append(number)

    print(f"embedded {counts.total()} documents; {len(matches)} are about astronomy")
    for worker in sorted(counts):
        print(f"{worker}: {counts[worker]} documents, model loads: {len(loads[worker])}")

    assert matches == list(range(2, DOCUMENTS, len(TOPICS))), "the wrong documents matched"
    assert [len(marks) for marks in loads.values()] == [1, 1], "expected one load on each worker"


if __name__ == "__main__":
    main()
