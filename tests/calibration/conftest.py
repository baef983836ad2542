import pytest
from transformers import AutoTokenizer

from djl_neo.calibration.source import find_data
from djl_neo.errors import InputError
from tests.tiny_models import write_tokenizer


@pytest.fixture(scope="session")
def tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    write_tokenizer(folder)
    return AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="session")
def real_tokenizer(smollm):
    return AutoTokenizer.from_pretrained(smollm)


@pytest.fixture
def save(tmp_path):
    def save(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


@pytest.fixture
def warnings():
    return []


@pytest.fixture
def read(tmp_path, save, warnings):
    """The rows of a file or folder, which is first written if `content` is given."""

    def read(name, content=None, **options):
        if content is not None:
            save(name, content)
        data = find_data(name, tmp_path, None, **options)
        warnings.extend(data.warnings)
        return list(data.rows(warnings.append))

    return read


@pytest.fixture
def refusal(read):
    """The message with which `read` refuses. Tests write SECRET into text that no message may show."""

    def refusal(*arguments, **options):
        with pytest.raises(InputError) as caught:
            read(*arguments, **options)
        message = str(caught.value)
        assert message.startswith("calib_dataset") and "\n" not in message and "SECRET" not in message
        assert caught.value.__cause__ is None
        return message

    return refusal
