"""What must hold with every version of the tokenizers library."""

from runtime.generation.text import Text
from tests.support import save_tokenizer


def test_tokens_past_the_vocabulary_have_no_text(tmp_path, monkeypatch):
    """A model whose embedding is padded can sample them."""
    monkeypatch.chdir(tmp_path)
    save_tokenizer()
    text = Text(tmp_path / "model.onnx")
    prompt = text.encode("w1 w2", chat=False)
    assert prompt == [1, 2]
    assert "".join(text.stream(prompt, [3, 128, 2**31 - 1, 4])) == " w3 w4"
