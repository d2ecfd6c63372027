import base64
import random
import string
import uuid

import pytest

from tpunb._util import credentials


@pytest.mark.parametrize(
    "item",
    [
        "HF_TOKEN=anything",
        "hf_token=anything",
        "WANDB_API_KEY=letters",
        "AWS_SECRET_ACCESS_KEY=/starts+like/a/path",
        "DB_PASSWORD=hunter2",
        "DB_PASSWORD=12345678",
        "PGPASSWORD=x",
        "GITHUB_PAT=words",
        "MINE=hf_words",
        "DATABASE_URL=postgres://ada:pw@db/runs",
        "DATA=https://bucket/file?X-Signature=8f3kQ0zLp1xY7vB2",
    ],
)
def test_a_secret_is_known_by_its_name_or_its_form(item):
    assert credentials.is_secret(*item.split("=", 1))


@pytest.mark.parametrize(
    "item",
    [
        "DTYPE=bfloat16",
        "PYTHONPATH=/tmp/tmp8f3kq0zl/code:/opt/lib",
        "TOKENIZERS_PARALLELISM=false",
        "MAX_TOKENS=4096",
        "KERAS_BACKEND=jax",
        "MODEL=meta-llama/Llama-3.1-8B-Instruct",
        "RUN=ResNet50_lr1e-3_v5e",
        "XLA_FLAGS=--xla_dump_to=/tmp/a1b2c3",
        "DATA=gs://bucket-4f2a9c/train",
        "GOOGLE_APPLICATION_CREDENTIALS=/keys/sa.json",
        "EMPTY_TOKEN=",
        "RUN=k3x9a2bq",
        "GIT_COMMIT=3f786850e387550fdab836ed7e6dc881de23001b",
    ],
)
def test_an_ordinary_setting_is_no_secret(item):
    assert not credentials.is_secret(*item.split("=", 1))


def test_a_random_token_is_a_secret_whatever_it_is_called():
    chance = random.Random(0)
    for _ in range(300):
        tokens = [
            "".join(chance.choices(string.ascii_letters + string.digits, k=32)),
            chance.randbytes(20).hex(),
            str(uuid.UUID(bytes=chance.randbytes(16))),
            base64.urlsafe_b64encode(chance.randbytes(32)).decode(),
        ]
        assert [token for token in tokens if not credentials.is_secret("MINE", token)] == []


def test_secrets_that_a_cell_or_an_env_file_spells_out_are_found():
    code = """os.environ['A_TOKEN'] = "first-one"; os.environ.setdefault("B_KEY", 'second-one')
%env C_SECRET=third-one
login(token="hf_Zq8x1LmT93vKp0Rr7sWd4YbN")
os.environ["DTYPE"] = "bfloat16"; sorted(x, key="learning_rate"); f(pad_token="<|endoftext|>")"""
    assert [name for name, _ in credentials.secrets_in_code(code)] == ["A_TOKEN", "B_KEY", "C_SECRET", "token"]  # fmt: skip
    text = "\ufeffA_KEY=one\r\n# B_KEY=no\r\nexport  C_TOKEN = 'two words' # why\r\nDEBUG=1\r\n"
    assert credentials.secrets_in_env_file(text) == [("A_KEY", "one"), ("C_TOKEN", "two words")]


def test_files_of_secrets_are_known_by_name():
    names = [".env", "app/.ENV", ".env.local", "prod.env", ".netrc", ".env.example", "env.py"]
    assert [name for name in names if not credentials.is_secret_file(name)] == names[-2:]
