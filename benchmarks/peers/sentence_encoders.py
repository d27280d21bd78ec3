"""The peer for embeddings: sentence-transformers, in float16 on a GPU and float32 on a CPU."""

import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules


def written(
    folder: str, vocabulary: dict[str, int], layers: int, width: int
) -> SentenceTransformer:
    """Saves a BERT with random weights, mean pooling and normalization, and returns it."""
    config = transformers.BertConfig(
        num_hidden_layers=layers, hidden_size=width, intermediate_size=4 * width
    )
    transformers.logging.disable_progress_bar()
    transformers.BertModel(config).save_pretrained(folder)
    transformers.BertTokenizer(vocabulary, model_max_length=512).save_pretrained(folder)
    stages = [modules.Transformer(folder), modules.Pooling(width), modules.Normalize()]
    SentenceTransformer(modules=stages, device="cpu").save(folder, create_model_card=False)
    model = SentenceTransformer(folder)
    return model.half() if torch.cuda.is_available() else model
