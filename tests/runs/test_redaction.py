import pytest

from harness.runs.redaction import Redactor, is_secret_file, remote_address


@pytest.mark.parametrize(
    ("address", "stored"),
    [
        ("https://user:t0ken@host/a.git", "https://host/a.git"),
        ("https://t0ken@host:8443/a.git", "https://host:8443/a.git"),
        ("https://me@lab.org:t0@k#e?n@host/a.git", "https://host/a.git"),
        ("https://user:t0/ken@host/a.git", "https://host/a.git"),
        ("https://host/a.git?anything=t0@ken#more", "https://host/a.git"),
        ("helper::https://git:t0ken@host/a", "helper::https://host/a"),
        ("user:t0ken@host:lab/a.git", "host:lab/a.git"),
        ("git@host:lab/a.git", "git@host:lab/a.git"),
        ("ssh://git@host:22/a.git", "ssh://git@host:22/a.git"),
        ("/srv/git/a.git", "/srv/git/a.git"),
    ],
)
def test_a_remote_keeps_its_place_and_loses_its_credentials(address, stored):
    assert remote_address(address) == stored


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        (["--token", "abc", "--out", "x"], ["--token", "***", "--out", "x"]),
        (["--wandb-key=a b"], ["--wandb-key=***"]),
        (["--set", "env.args.api_key=a,b"], ["--set", "env.args.api_key=***"]),
        (["--set=env.args.password=a b"], ["--set=env.args.password=***"]),
        (["env.args={secret: 'a b', n: 2}"], ["env.args={secret: '***', n: 2}"]),
        (["env.args={n: 2, apiKey: abc}"], ["env.args={n: 2, apiKey: ***}"]),
        (["uri=postgres://me:pw@db/x"], ["uri=postgres://***@db/x"]),
        (["http://h/x?n=1&access_token=abc&m=2"], ["http://h/x?n=1&access_token=***"]),
        (["env.args.max_tokens=64", "env.args.key=red"], None),
    ],
)
def test_secret_arguments_are_blanked(given, stored):
    assert Redactor(given).command() == (stored or given)


@pytest.mark.parametrize(
    ("line", "stored"),
    [
        ('+API_KEY = "abcdefgh"', '+API_KEY = "***"'),
        ('+os.environ["HF_TOKEN"] = "hf_abcdef"', '+os.environ["HF_TOKEN"] = "***"'),
        ("+  password: hunter2hunter2  # old", "+  password: ***  # old"),
        ("+pkg @ git+https://t0ken@host/a.git@v1", "+pkg @ git+https://***@host/a.git@v1"),
        ("+get('https://u:a/b@host/?sig=abc&n=1')", "+get('https://***@host/?sig=***&n=1')"),
        ("+login('from-the-environment', 'from-an-option')", "+login('***', '***')"),
        (
            "+-----BEGIN RSA PRIVATE KEY-----\n+MIIE\n+-----END RSA PRIVATE KEY-----",
            "+-----BEGIN RSA PRIVATE KEY-----***-----END RSA PRIVATE KEY-----",
        ),
        ('+token = tokens[0]\n+key = "observation"\n+flag = true\n+y = a @ b', None),
        ('+API_KEY: str = "sk-abc123def456"', '+API_KEY: str = "***"'),
        ("-HF_TOKEN=hf_abcdef harness train x.yaml", "-HF_TOKEN=*** harness train x.yaml"),
        ("+serve --token abc123def456 --port 123456", "+serve --token *** --port 123456"),
        ("+password: p@ssw0rd!23", "+password: ***"),
        ("+token: eyJhbGc1.eyJzdWI2.abc3", "+token: ***"),
        ('+environ.setdefault("HF_TOKEN", "hf_abcdef")', '+environ.setdefault("HF_TOKEN", "***")'),
        ("+HF_TOKEN=$FROM_OUTSIDE run --token $ALSO_THERE\n+token: Tensor\n+f(token=tokens)", None),
        ("+FORWARD_PASS = 10_000_000", None),
        ("+https://host:8080/a.git@v1 ssh://git@host/a", None),
    ],
)
def test_secrets_in_text_are_blanked_and_code_is_not(monkeypatch, line, stored):
    monkeypatch.setenv("LAB_KEY", "from-the-environment")
    monkeypatch.setenv("USE_TOKEN", "true")
    monkeypatch.setenv("TOKENIZER", "observation")
    assert Redactor(["--password", "from-an-option"]).text(line) == (stored or line)


def test_secret_files_are_known_by_name():
    secret = [".env", "a/.env.local", "tls/Server.PEM", ".aws/config", "credentials.json", "id_rsa"]
    ordinary = ["env.py", "envs/keys.py", "tokenizer.py", "experiment.yaml"]
    assert list(filter(is_secret_file, secret + ordinary)) == secret
