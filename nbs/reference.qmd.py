"""---
title: API reference
description: The functions and classes that programs use, with their parameters
toc-depth: 2
---"""

# nbdev runs this when it builds the site, and what it prints is the page. It parses the modules and imports none.

import ast
import io
import re
import tokenize
from pathlib import Path
from typing import NamedTuple

import xprotonet_nb

PACKAGE = Path(xprotonet_nb.__file__).parent

# The page opens with the names that the package itself exports. These follow them.
SECTIONS = {
    "A trained model": "Model Explanation PrototypeSet View draw_view Picture predict_records export_onnx",
    "Data": """Cohort inspect_data read_nih split_cohort summarize_split CXRLoader read_square read_squares
        ResizedImage as_batch MARKER""",
    "Training": "Recipe get_recipe XProtoLearner MultiLabelLearner LossTerm new_encoder",
    "The network": "XProtoNet Classifier Encoder Head OccurrenceHead Output SavedModel Source write_model",
    "Evaluation": """Evaluation Calibration ExplanationQuality PairedComparison Recalibration plot_aucs cells
        peak_in_boxes share_in_boxes""",
    "Audit, review and editing": "Audit review_model Review edit_model Edit",
    "Experiments": """run_sweep Sweep run_experiment Results Comparison write_comparison plot_methods plot_roc
        plot_training reproduce figure4 figure5 figure6 figure7 phantom_model DEMO PAPER_DEMO""",
}


class Parameter(NamedTuple):
    name: str
    annotation: ast.expr | None
    default: ast.expr | None
    meaning: str


class Entry(NamedTuple):
    name: str
    kind: str
    summary: str
    parameters: list[Parameter]
    returns: Parameter | None = None


class Module:
    """The definitions in an exported module, with the comments that describe them."""

    def __init__(self, path: Path):
        source = path.read_text(encoding="utf-8")
        self.name = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
        self.notebook = re.search(r"File to edit: .*?nbs/(.*\.ipynb)", source)[1]
        self.definitions = {name: node for node in ast.parse(source).body if (name := get_defined_name(node))}
        tokens = tokenize.generate_tokens(io.StringIO(source).readline)
        comments = [token for token in tokens if token.type == tokenize.COMMENT and not token.string.startswith("# %%")]
        self.comments = {token.start[0]: token.string.lstrip("# ") for token in comments}
        self.comment_only_lines = {token.start[0] for token in comments if token.line.lstrip().startswith("#")}

    def get_comment(self, first: ast.AST, last: ast.AST | None = None) -> str:
        """Return the comment beside the nodes from `first` to `last`, or else the one just above them."""
        beside, above = range(first.lineno, (last or first).end_lineno + 1), []
        while (line := first.lineno - len(above) - 1) in self.comment_only_lines:
            above.insert(0, line)
        texts = [self.comments[line] for line in beside if line in self.comments] or map(self.comments.get, above)
        return " ".join(text for text in texts if not text.startswith(("noqa", "type:")))

    def list_parameters(self, function: ast.FunctionDef) -> list[Parameter]:
        arguments = function.args
        positional = arguments.posonlyargs + arguments.args
        defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
        candidates = [
            *(("", argument, default) for argument, default in zip(positional, defaults, strict=True)),
            ("*", arguments.vararg, None),
            *(("", *pair) for pair in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)),
            ("**", arguments.kwarg, None),
        ]
        return [
            Parameter(stars + argument.arg, argument.annotation, default, self.get_comment(argument, default))
            for stars, argument, default in candidates
            if argument is not None and argument.arg not in ("self", "cls")
        ]

    def describe_function(self, name: str, kind: str, function: ast.FunctionDef) -> Entry:
        returns = None
        if function.returns and ast.unparse(function.returns) != "None":
            returns = Parameter("returns", function.returns, None, self.comments.get(function.returns.end_lineno, ""))
        return Entry(name, kind, ast.get_docstring(function) or "", self.list_parameters(function), returns)

    def list_members(self, node: ast.ClassDef) -> dict[str, ast.stmt]:
        """Return the class's members, with those that it inherits from this module's private classes."""
        members = {name: member for member in node.body if (name := get_defined_name(member))}
        for base in map(ast.unparse, node.bases):
            if base.startswith("_") and base in self.definitions:
                inherited = self.list_members(self.definitions[base])
                members |= {name: member for name, member in inherited.items() if name not in members}
        return members

    def describe_class(self, node: ast.ClassDef) -> list[Entry]:
        members = self.list_members(node)
        public_members = {name: member for name, member in members.items() if not name.startswith("_")}
        parameters = self.list_parameters(members["__init__"]) if "__init__" in members else []
        parameters += [
            Parameter(name, member.annotation, member.value, self.get_comment(member))
            for name, member in public_members.items()
            if isinstance(member, ast.AnnAssign) and name not in {parameter.name for parameter in parameters}
        ]
        entries = [Entry(node.name, "class", ast.get_docstring(node) or "", parameters)]
        for name, member in public_members.items():
            if isinstance(member, ast.FunctionDef) and ast.get_docstring(member):  # Overrides have their base's docs
                is_property = any("property" in ast.unparse(decorator) for decorator in member.decorator_list)
                kind = "property" if is_property else "method"
                entries.append(self.describe_function(f"{node.name}.{name}", kind, member))
        return entries

    def describe(self, name: str) -> list[Entry]:
        """Return the entry for `name`, and then one for each of its methods."""
        node = self.definitions[name]
        if isinstance(node, ast.ClassDef):
            return self.describe_class(node)
        if isinstance(node, ast.FunctionDef):
            return [self.describe_function(name, "function", node)]
        return [Entry(name, "constant", self.get_comment(node), [])]


def get_defined_name(node: ast.stmt) -> str | None:
    if isinstance(node, ast.Assign | ast.AnnAssign):
        return ast.unparse(node.target if isinstance(node, ast.AnnAssign) else node.targets[0])
    return getattr(node, "name", None)


def find_module(name: str) -> Module:
    matches = [module for module in MODULES if name in module.definitions]
    if len(matches) != 1:
        raise LookupError(f"Expected one module that defines {name}, found {[module.name for module in matches]}")
    return matches[0]


def escape_markdown(text: str) -> str:
    return re.sub(r"(`[^`]*`)|([|<*$@])", lambda match: match[1] or "\\" + match[2], text)


def format_type(annotation: ast.expr | None) -> str:
    if annotation is None:
        return ""
    text = annotation.value if isinstance(annotation, ast.Constant) else ast.unparse(annotation)
    return "" if re.search(r"\b_\w", text) else f"`{text}`"  # A private alias tells a reader nothing


def format_entry(entry: Entry, module: Module) -> str:
    rows = []
    for name, annotation, default, meaning in entry.parameters:
        has_literal_default = default is not None and not isinstance(default, ast.Call)
        signature = f"{name}={ast.unparse(default)}" if has_literal_default else name
        rows.append(f"| `{signature}` | {escape_markdown(meaning)} | {format_type(annotation)} |")
    if entry.returns:
        rows.append(f"| *returns* | {escape_markdown(entry.returns.meaning)} | {format_type(entry.returns[1])} |")
    header = ["| name | meaning | type |", f"|{'-' * 26}|{'-' * 48}|{'-' * 26}|"]

    if "." in entry.name:
        heading, location = "###", entry.kind
    else:
        source = "xprotonet_nb" if entry.name in xprotonet_nb.__all__ else module.name
        heading, location = "##", f"{entry.kind} in `{source}` ([chapter]({module.notebook}))"
    table = "\n".join(header + rows) if rows else ""
    summary = escape_markdown(entry.summary)
    return f"{heading} `{entry.name}` {{#{entry.name}}}\n\n[{location}]{{.text-muted}}\n\n{summary}\n\n{table}\n"


MODULES = [Module(path) for path in PACKAGE.rglob("[!_]*.py")]
NAMES = {"The main names": xprotonet_nb.__all__} | {title: names.split() for title, names in SECTIONS.items()}

print("Most programs need only these names, which come from the package: `from xprotonet_nb import load_model`.\n")
print(f"| name | purpose |\n|{'-' * 26}|{'-' * 74}|")
for name in xprotonet_nb.__all__:
    print(f"| [`{name}`](#{name}) | {escape_markdown(find_module(name).describe(name)[0].summary)} |")
print("\nThe other names on this page come from their modules. A name that is not on it may change in any release.\n")
for title, names in NAMES.items():
    print(f"# {title}\n")
    for name in names:
        module = find_module(name)
        print(*(format_entry(entry, module) for entry in module.describe(name)), sep="\n")
