import pytest

from tests.support import LLAMA


@pytest.fixture(scope="session")
def chat_folder(exports, tmp_path_factory):
    from tests.runtime.serving.rig import chat_model

    return chat_model(exports(LLAMA)[1], tmp_path_factory.mktemp("served") / "tiny-chat")
