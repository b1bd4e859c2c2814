"""Finds API keys and passwords in source code and in settings, because users share their run folders."""

import ast
import io
import re
import tokenize
import warnings
from collections.abc import Callable, Iterator

MASK = "***"

Test = Callable[[str, str], bool]  # of a name, and of the string that it is given

_CERTAIN_NAME = re.compile(
    r"(password|passwd|passphrase|(api|access|secret|private|license)_?key|(api|access|auth|bearer|hf|refresh)_?token"
    r"|(api|app|client|jwt|signing|webhook)_?secret|authorization)s?$"
)
_POSSIBLE_NAME = re.compile(r"(^|_)(key|token|secrets?|pwd|pass|auth|credentials?)$")
# What providers' keys look like, and the password in a URL.
_KNOWN_FORM = re.compile(
    r"\b(?:sk-|hf_|gsk_|xai-|gh[pousr]_|github_pat_|glpat-|xox[abp]-|AKIA|AIza)(?=[\w-]*[A-Z0-9])[\w-]{16,}"
    r"|(?<=Bearer )[\w.~+/=-]{16,}"
    r"|(?P<before>://[^\s/:@'\"]*:)[^\s/@'\"{}]+(?=@)"
    r"|(?P<query>[?&](?:api_?key|key|token|access_token)=)[\w.%-]{8,}"
)
# A name and its string as they stand in any text: in a comment, in a gin binding, or in code that does not parse.
_NAMED_STRING = re.compile(
    r"""(?<![\w-])(?P<name>[\w-]+)['"]?\]?[ \t]*[=:][ \t]*"""
    r"""(?P<quote>['"])(?P<value>(?:\\.|(?!(?P=quote))[^\\\n])+)(?P=quote)"""
)


def may_be_secret(name: str, value: str) -> bool:
    """Also true of `eos_token = '</s>'`. It is for where masking too much does no harm."""
    name = _snake_case(name)
    return bool(value and (_CERTAIN_NAME.search(name) or _POSSIBLE_NAME.search(name)))


def is_secret(name: str, value: str) -> bool:
    """Not true of `answer_key = 'solution'`. It is for where a masked value is no longer compared."""
    is_certain = _CERTAIN_NAME.search(_snake_case(name)) or _looks_random(value)
    return bool(may_be_secret(name, value) and is_certain)


def without_known_forms(text: str) -> str:
    return _KNOWN_FORM.sub(lambda match: (match["before"] or match["query"] or "") + MASK, text)


def masked_source(source: bytes, test: Test) -> bytes:
    """Returns Python source in which the strings that pass the test are masked, and keys of known forms."""
    try:
        encoding, _ = tokenize.detect_encoding(io.BytesIO(source).readline)
    except SyntaxError:
        encoding = "utf-8"
    text = source.decode(encoding, "replace")
    masked = _without_assigned_strings(text, test)
    masked = _without_named_strings(masked, test)
    masked = without_known_forms(masked)
    return source if masked == text else masked.encode(encoding, "replace")


def _snake_case(name: str) -> str:
    """Also drops a trailing number, as in KEY_2."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", name).lower().rstrip("_0123456789")


def _looks_random(value: str) -> bool:
    is_mixed = re.search(r"\d", value) or (re.search("[a-z]", value) and re.search("[A-Z]", value))
    return bool(is_mixed and re.fullmatch(r"[\w.~+/=:-]{16,}", value))


def _without_named_strings(text: str, test: Test) -> str:
    def masked(match: re.Match[str]) -> str:
        before = text[match.start() : match.start("value")]
        value = MASK if test(match["name"], match["value"]) else _without_named_strings(match["value"], test)
        return before + value + match["quote"]

    return _NAMED_STRING.sub(masked, text)


def _without_assigned_strings(text: str, test: Test) -> str:
    opening = "if True:\n" if text[:1].isspace() and text.lstrip(" \t")[:1] != "\n" else ""  # for a class's methods
    try:
        with warnings.catch_warnings(action="ignore"):  # Python has already said what it thinks of this source
            tree = ast.parse(opening + text)
    except (SyntaxError, ValueError, RecursionError):  # such as the line that holds a lambda
        return text
    secrets = {
        string
        for node in ast.walk(tree)
        for name, value in _assignments(node)
        for string in _strings_in(value)
        if test(name, _text_of(string))
    }
    content = (opening + text).encode()
    line_starts = [0, *(match.end() for match in re.finditer(b"\r\n?|\n", content))]
    for string in sorted(secrets, key=lambda each: (each.lineno, each.col_offset), reverse=True):
        assert string.end_lineno and string.end_col_offset
        start = line_starts[string.lineno - 1] + string.col_offset
        end = line_starts[string.end_lineno - 1] + string.end_col_offset
        content = content[:start] + f'"{MASK}"'.encode() + content[end:]
    text = content.decode().removeprefix(opening)
    for value in sorted(filter(_looks_random, map(_text_of, secrets))):  # it may stand in a comment too
        text = text.replace(value, MASK)
    return text


def _assignments(node: ast.AST) -> Iterator[tuple[str, ast.expr | None]]:
    """Yields each name that this node gives a value to."""
    match node:
        case ast.Assign(targets, value):
            for target in targets:
                yield from _unpacked(target, value)
        case ast.AnnAssign() | ast.AugAssign() | ast.NamedExpr():
            yield from _unpacked(node.target, node.value)
        case ast.keyword(str(name), value):
            yield name, value
        case ast.Dict(keys, values):
            for key, value in zip(keys, values, strict=True):
                yield from _unpacked(key, value)
        case ast.arguments():
            positional = [*node.posonlyargs, *node.args]
            yield from zip((each.arg for each in reversed(positional)), reversed(node.defaults), strict=False)
            yield from zip((each.arg for each in node.kwonlyargs), node.kw_defaults, strict=True)
        case ast.Call(_, [ast.Constant(str(name)), value]):  # as in os.environ.setdefault("API_KEY", "...")
            yield name, value


def _unpacked(target: ast.expr | None, value: ast.expr | None) -> Iterator[tuple[str, ast.expr | None]]:
    match target:
        case ast.Name(name) | ast.Attribute(_, name) | ast.Constant(str(name)):
            yield name, value
        case ast.Subscript(_, ast.Constant(str(name))):
            yield name, value
        case ast.Tuple(targets) | ast.List(targets) if isinstance(value, ast.Tuple | ast.List):
            for each, own in zip(targets, value.elts, strict=False):
                yield from _unpacked(each, own)


def _strings_in(value: ast.expr | None) -> Iterator[ast.expr]:
    """Yields the literals that the value may be made of. The name in `os.environ["API_KEY"]` is not one."""
    parts: list[ast.expr] = []
    match value:
        case ast.Constant(str() | bytes()):
            yield value
        case ast.JoinedStr() if any(map(_looks_random, _text_of(value).split())):
            yield value
        case ast.List(items) | ast.Tuple(items) | ast.Set(items) | ast.Dict(_, items) | ast.BoolOp(_, items):
            parts = items
        case ast.BinOp(first, _, second) | ast.IfExp(_, first, second):
            parts = [first, second]
        case ast.Call(ast.Attribute(_, "get" | "getenv" | "pop") | ast.Name("getenv"), arguments, keywords):
            parts = [*arguments[1:], *(each.value for each in keywords)]
        case ast.Call(ast.Attribute(ast.Constant() as text, "strip" | "encode")):
            parts = [text]
        case ast.Call(_, arguments):
            parts = [each for each in arguments if _looks_random(_text_of(each))]
    for part in parts:
        yield from _strings_in(part)


def _text_of(node: ast.expr) -> str:
    match node:
        case ast.Constant(str(text)):
            return text
        case ast.Constant(bytes(content)):
            return content.decode("latin-1")
        case ast.JoinedStr(parts):
            return " ".join(map(_text_of, parts))
    return ""
