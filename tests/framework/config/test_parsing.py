import pytest

from noisyrl import UsageError
from noisyrl.framework.config.parsing import MAX_BYTES, parse_override, read_yaml

VALID_YAML = "# café\nalgo:\n  lr: 1e-3\n  dueling: true\n"


def write_and_read(tmp_path, content):
    file = tmp_path / "a.yaml"
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_yaml(file)


@pytest.mark.parametrize(
    "content",
    [
        VALID_YAML,
        VALID_YAML.replace("\n", "\r\n"),
        VALID_YAML.encode("utf-8-sig"),
        VALID_YAML.encode("utf-16"),
        "---\n" + VALID_YAML.rstrip(),
        VALID_YAML.replace("true", "True  # a\N{NO-BREAK SPACE}comment"),
        '{"algo": {"lr": 0.001, "dueling": true}}',
    ],
)
def test_encodings_and_line_endings_parse_equally(tmp_path, content):
    assert write_and_read(tmp_path, content) == {"algo": {"lr": 0.001, "dueling": True}}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (VALID_YAML.encode("latin-1"), "Save the file as UTF-8"),
        ("algo:\n\tlr: 1\n", "line 2: a tab"),
        (f"```yaml\n{VALID_YAML}```\n", "line 1: a Markdown code fence"),
        ("algo:\N{NO-BREAK SPACE}\n  lr: 1\n", "line 1: a no-break space"),
        ("a: 1\nslippery: false\N{NO-BREAK SPACE}\n", "line 2: a no-break space"),
        ("seed:3\n", "a space after each colon"),
        ("- a\n", "key: value"),
        ("a: 1\na: 2\n", "duplicate key a"),
        ("a: 1\n---\na: 2\n", "line 2"),
        ("seed: 010\n", "010 as 8"),
        ("limit: 1:30\n", "1:30 as 90"),
        ("hidden: !!python/tuple [8, 8]\n", "python/tuple is not supported"),
        ("a: !!bool maybe\n", "bool is not supported"),
        ("a: &a [*a]\n", "contains itself"),
    ],
)
def test_invalid_file_is_rejected_with_its_name_and_cause(tmp_path, content, cause):
    with pytest.raises(UsageError, match=rf"a\.yaml: .*{cause}"):
        write_and_read(tmp_path, content)


def make_chain(count, line):
    return "k0: &k0 x\n" + "".join(line.replace("NEW", f"k{n + 1}").replace("OLD", f"k{n}") for n in range(count))


@pytest.mark.parametrize(
    ("accepted", "rejected", "limit"),
    [
        ("a: 1\n".ljust(MAX_BYTES, "#"), "a: 1\n".ljust(MAX_BYTES + 1, "#"), "256 KiB"),
        ("a: " + "[" * 19 + "]" * 19, "a: " + "[" * 21 + "]" * 21, "20 levels"),
        ("a: []", "a: " + "[" * 100_000, "20 levels"),
        (make_chain(10, "NEW: &NEW [*OLD]\n"), make_chain(30, "NEW: &NEW [*OLD]\n"), "20 levels"),
        (f"a: {[0] * 9_990}", f"a: {[0] * 10_000}", "10,000 values"),
        (make_chain(3, "NEW: &NEW [*OLD, *OLD]\n"), make_chain(18, "NEW: &NEW [*OLD, *OLD]\n"), "10,000 values"),
        (make_chain(10, "NEW: ${OLD}${OLD}\n"), make_chain(11, "NEW: ${OLD}${OLD}\n"), "20 interpolations"),
    ],
    ids=["bytes", "nesting", "deep nesting", "nesting by alias", "values", "values by alias", "interpolations"],
)
def test_limits(tmp_path, accepted, rejected, limit):
    assert write_and_read(tmp_path, accepted)
    with pytest.raises(UsageError, match=limit):
        write_and_read(tmp_path, rejected)


@pytest.mark.parametrize(
    ("text", "value"),
    [("1e-3", 0.001), ("[8, 8]", [8, 8]), ("null", None), ("a=b", "a=b"), ("007", 7), ("'010'", "010"), ("m:C", "m:C")],
)
def test_override_is_parsed_as_yaml(text, value):
    assert parse_override(f"key={text}") == ("key", value)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("train.seed", "key=value"),
        ("train.seed=", "key=value"),
        ("train.seed=010", "train.seed.*010 as 8"),
        ("algo.hidden=[8,", "algo.hidden.*Put quotes around"),
        ("a=" + "[" * 5000, "20 levels"),
    ],
    ids=lambda text: text[:20],
)
def test_invalid_override_is_rejected(text, cause):
    with pytest.raises(UsageError, match=cause):
        parse_override(text)
