"""Rewrites a Jinja2 template as a minijinja one that means the same.

Chat templates are written against Jinja2 and Python. minijinja differs in dozens of small ways:
whitespace rules, missing string methods, other filters, the printing of floats. So Jinja2's own
parser reads the source, minijinja runs the control flow under its fuel limit, and whatever could
differ becomes a call to `_python`, which does it the way Jinja2 would.
"""

import json
from collections.abc import Iterable

from jinja2 import nodes

_NATIVE_FILTERS = ("default", "d", "length", "count")
_NATIVE_TESTS = ("defined", "undefined", "none", "string", "true", "false")
_NEED_LENGTH = ("length", "last", "revindex", "revindex0")
_COMPARISONS = {
    **{"eq": "==", "ne": "!=", "gt": ">", "gteq": ">=", "lt": "<", "lteq": "<="},
    **{"in": "in", "notin": "not in"},
}


class Untranslatable(Exception):
    """The template uses something that minijinja cannot be made to do."""

    def __init__(self, construct: str, line: int) -> None:
        super().__init__(f"line {line}: {construct} is not supported")


def translate(template: nodes.Template) -> str:
    writer = _Writer()
    writer.block(template.body)
    return "".join(writer.pieces)


class _Writer:
    """Writes Jinja2's syntax tree as minijinja's source."""

    def __init__(self) -> None:
        self.pieces: list[str] = []
        self._line = 1
        self._barred_jumps: list[nodes.Node] = []  # minijinja panics on one out of a `with`.

    def block(self, body: Iterable[nodes.Node]) -> None:
        for node in body:
            self._statement(node)

    def _tag(self, text: str, body: Iterable[nodes.Node] = ()) -> None:
        self.pieces.append(f"{{% {text} %}}")
        self.block(body)

    def _keep_line(self, node: nodes.Node) -> None:
        """So that minijinja's errors point into the original."""
        if node.lineno > self._line:
            self.pieces.append("{#" + "\n" * (node.lineno - self._line) + "#}")
            self._line = node.lineno

    def _scope(self, body: list[nodes.Node], names: str = "_ = none") -> None:
        """What it sets is forgotten after it."""
        self._barred_jumps += _jumps(body)
        self._tag(f"with {names}", body)
        self._tag("endwith")

    def _print(self, node: nodes.Node) -> None:
        if not (_is_text(node) or _is_lookup(node)):
            self._tag(f"set _printed = {_value(node)}")
            node = nodes.Name("_printed", "load")
        self.pieces.append(f"{{{{ {_text(node)} }}}}")

    def _callable(self, head: str, node: nodes.Macro | nodes.CallBlock) -> None:
        """In minijinja's own defaults, one cannot name an earlier parameter."""
        self._tag(head)
        for name, default in zip(node.args[-len(node.defaults) :], node.defaults, strict=False):
            self._tag(f"if {name.name} is undefined", [nodes.Assign(name, default, lineno=0)])
            self._tag("endif")
        self.block(node.body)

    def _statement(self, node: nodes.Node) -> None:
        self._keep_line(node)
        match node:
            case nodes.Output():
                for child in node.nodes:
                    self._keep_line(child)
                    self._print(child)
            case nodes.If():
                self._tag(f"if {_value(node.test)}", node.body)
                for branch in node.elif_:
                    self._keep_line(branch)
                    self._tag(f"elif {_value(branch.test)}", branch.body)
                self._tag("else", node.else_)
                self._tag("endif")
            case nodes.For():
                only = f" if {_value(node.test)}" if node.test else ""
                recursive = " recursive" if node.recursive else ""
                head = f"for {_target(node.target)} in {_iterable(node)}{only}{recursive}"
                self._tag(head)
                if node.find(nodes.For):  # The renderer's watcher then lets other threads run.
                    self.pieces.append('{{ "" }}')
                self.block(node.body)
                if node.else_:
                    self._tag("else")
                    (self.block if _jumps(node.else_) else self._scope)(node.else_)
                self._tag("endfor")
            case nodes.Assign():
                self._tag(f"set {_target(node.target)} = {_value(node.node)}")
            case nodes.AssignBlock() | nodes.FilterBlock():
                self._tag("set _block")
                self._scope(node.body)
                self._tag("endset")
                result = _value(node.filter) if node.filter else "_block"
                if isinstance(node, nodes.AssignBlock):
                    self._tag(f"set {_target(node.target)} = {result}")
                else:
                    self.pieces.append(f"{{{{ {result} }}}}")
            case nodes.Macro():
                self._callable(f"macro {node.name}({_parameters(node)})", node)
                self._tag("endmacro")
            case nodes.CallBlock():
                self._callable(f"call({_parameters(node)}) {_value(node.call)}", node)
                self._tag("endcall")
            case nodes.With():
                pairs = zip(node.targets, node.values, strict=True)
                names = ", ".join(f"{_target(name)} = {_value(value)}" for name, value in pairs)
                self._scope(node.body, names)
            case nodes.Break() | nodes.Continue() if any(node is x for x in self._barred_jumps):
                refusal = Untranslatable("a jump out of `with`, `set` or `filter`", node.lineno)
                self.pieces.append(f"{{{{ raise_exception({_literal(str(refusal))}) }}}}")
            case nodes.Break() | nodes.Continue():
                self._tag(type(node).__name__.lower())
            case _:
                raise Untranslatable(f"`{{% {type(node).__name__.lower()} %}}`", node.lineno)


def _jumps(body: Iterable[nodes.Node]) -> list[nodes.Node]:
    """Each `break` and `continue` that leaves it."""
    found: list[nodes.Node] = []
    for node in body:
        if isinstance(node, nodes.Break | nodes.Continue):
            found.append(node)
        elif isinstance(node, nodes.Stmt):
            found += _jumps(node.else_ if isinstance(node, nodes.For) else node.iter_child_nodes())
    return found


def _target(node: nodes.Node) -> str:
    match node:
        case nodes.NSRef():
            return f"{node.name}.{node.attr}"
        case nodes.Tuple():
            return "(" + "".join(f"{_target(item)}, " for item in node.items) + ")"
    return _value(node)


def _parameters(node: nodes.Macro | nodes.CallBlock) -> str:
    for name in node.find_all(nodes.Name):
        if name.name in ("varargs", "kwargs") and name.name not in (a.name for a in node.args):
            raise Untranslatable(f"`{name.name}` in a macro", name.lineno)
    return ", ".join(argument.name for argument in node.args)


def _iterable(node: nodes.For) -> str:
    """In a loop over a string, minijinja does not know how many turns are left."""
    value = _value(node.iter)
    if not any(each.attr in _NEED_LENGTH for each in node.find_all(nodes.Getattr)):
        return value
    if _is_lookup(node.iter):
        return f"({value}|list if {value} is string else {value})"
    return f"(({value})|list)"


def _value(node: nodes.Node | None) -> str:
    match node:
        case None:  # the input of a block's filter
            return "_block"
        case nodes.Name():
            return node.name
        case nodes.TemplateData():
            return _literal(node.data)
        case nodes.Const():
            return _literal(node.value)
        case nodes.List():
            return "[" + ", ".join(map(_value, node.items)) + "]"
        case nodes.Tuple():
            return "(" + "".join(f"{_value(item)}, " for item in node.items) + ")"
        case nodes.Dict():
            return "{" + ", ".join(f"{_value(p.key)}: {_value(p.value)}" for p in node.items) + " }"
        case nodes.Getattr() if hasattr(dict, node.attr):  # In Jinja2 the method wins over a key.
            return _python("attribute", node.attr, [node.node])
        case nodes.Getattr():
            return f"({_value(node.node)}).{node.attr}"
        case nodes.Getitem():
            return f"({_value(node.node)})[{_value(node.arg)}]"
        case nodes.Slice():
            return ":".join(_value(x) if x else "" for x in (node.start, node.stop, node.step))
        case nodes.Mod():
            return _python("modulo", "", [node.left, node.right])
        case nodes.Add() if _is_markup(node):  # Jinja2 escapes what is added to such text.
            sides = (node.left, node.right)
            safe = (_value(x) if _is_markup(x) else _python("filter", "escape", [x]) for x in sides)
            return f"({' + '.join(safe)})"
        case nodes.BinExpr():
            return f"({_value(node.left)} {node.operator} {_value(node.right)})"
        case nodes.Pos():
            return _value(node.node)
        case nodes.UnaryExpr():
            return f"({node.operator} ({_value(node.node)}))"
        case nodes.Concat():
            return "(" + " ~ ".join(map(_text, node.nodes)) + ")"
        case nodes.Compare(ops=[nodes.Operand(op="in" | "notin") as operand]):
            return f"({'not ' * (operand.op == 'notin')}{_membership(node.expr, operand.expr)})"
        case nodes.Compare():
            rest = "".join(f" {_COMPARISONS[each.op]} {_value(each.expr)}" for each in node.ops)
            return f"({_value(node.expr)}{rest})"
        case nodes.CondExpr():
            otherwise = f" else {_value(node.expr2)}" if node.expr2 else ""
            return f"({_value(node.expr1)} if {_value(node.test)}{otherwise})"
        case nodes.Filter() if node.name in _NATIVE_FILTERS and not node.kwargs:
            return f"(({_value(node.node)})|{node.name}({_arguments(node)}))"
        case nodes.Test() if node.name in _NATIVE_TESTS:
            return f"(({_value(node.node)}) is {node.name})"
        case nodes.Filter() | nodes.Test():
            return _python(type(node).__name__.lower(), node.name, [node.node], node)
        case nodes.Call(node=nodes.Getattr() as method) if _value(method.node) != "loop":
            return _python("method", method.attr, [method.node], node)
        case nodes.Call():
            return f"{_value(node.node)}({_arguments(node)})"
    raise Untranslatable(f"the expression `{type(node).__name__}`", node.lineno)


def _is_markup(node: nodes.Node) -> bool:
    if isinstance(node, nodes.Add):
        return _is_markup(node.left) or _is_markup(node.right)
    return isinstance(node, nodes.Filter) and node.name in ("safe", "e", "escape")


def _membership(item: nodes.Node, container: nodes.Node) -> str:
    """minijinja also finds the methods of a Python dict in it."""
    found = f"({_value(item)} in {_value(container)})"
    if isinstance(item, nodes.Const) and not hasattr(dict, str(item.value)):
        return found
    exactly = _python("test", "in", [item, container])
    return f"({found} and ({_value(item)} not in _dict_methods or {exactly}))"


def _literal(value: object) -> str:
    return "none" if value is None else json.dumps(value, ensure_ascii=False)


def _text(node: nodes.Node) -> str:
    if _is_cheap(node) and not _is_text(node):
        value = _value(node)
        return f"({value} if {value} is string else {_python('filter', 'string', [node])})"
    return _value(node)


def _is_text(node: nodes.Node | None) -> bool:
    """Whether it surely gives a string."""
    match node:
        case nodes.Const():
            return isinstance(node.value, str)
        case nodes.Add():
            return _is_text(node.right) or _is_text(node.left)
        case nodes.Filter():
            return node.name in ("tojson", "trim", "string", "join")
    return isinstance(node, nodes.TemplateData | nodes.Concat)


def _is_cheap(node: nodes.Node | None) -> bool:
    """Whether it may be evaluated twice: once to find its type, and once for its value."""
    match node:
        case nodes.Call(node=nodes.Getattr(attr="get") as method):
            return all(map(_is_plain, [method.node, *node.args]))
        case nodes.Filter():
            return node.name in ("default", "d") and all(map(_is_plain, [node.node, *node.args]))
        case nodes.BinExpr() | nodes.CondExpr() | nodes.Neg():
            return all(map(_is_plain, node.iter_child_nodes()))
    return _is_plain(node)


def _is_plain(node: nodes.Node | None) -> bool:
    return isinstance(node, nodes.Const) or _is_lookup(node)


def _is_lookup(node: nodes.Node | None) -> bool:
    while isinstance(node, nodes.Getattr | nodes.Getitem):
        node = node.node
    return isinstance(node, nodes.Name)


def _for_python(node: nodes.Node | None) -> str:
    """Left alone, undefined would arrive in Python as None, and 1.0 as 1."""
    value = _value(node)
    kept = f"({value})|default(_undefined)"
    if _is_cheap(node) and not _is_text(node):
        return f"(_float({value}|string) if {value} is float else {kept})"
    return kept


def _arguments(call: nodes.Call | nodes.Filter | nodes.Test, *, python: bool = False) -> str:
    write = _for_python if python else _value
    return ", ".join(
        [
            *map(write, call.args),
            *([f"*{_value(call.dyn_args)}"] if call.dyn_args else []),
            *(f"{keyword.key}={write(keyword.value)}" for keyword in call.kwargs),
            *([f"**{_value(call.dyn_kwargs)}"] if call.dyn_kwargs else []),
        ]
    )


def _python(
    kind: str,
    name: str,
    operands: Iterable[nodes.Node | None],
    call: nodes.Call | nodes.Filter | nodes.Test | None = None,
) -> str:
    """The result comes back in a list, which is empty for undefined."""
    rest = _arguments(call, python=True) if call else ""
    return f'_python("{kind}", "{name}", {", ".join(map(_for_python, operands))}, {rest})[0]'
