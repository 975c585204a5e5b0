//! Parses a filter, refuses what can never work, and lowers the rest to [`Node`]s.

use std::{sync::Arc, thread};

use cel::{
    IdedExpr, ParseErrors,
    common::ast::{
        CallExpr, ComprehensionExpr, EntryExpr, Expr, LiteralValue, MapExpr, operators as names,
    },
    parser::PrattParser,
};

use super::{
    Fields, Filter,
    library::{self, Function},
    node::{BodyUse, Fold, Loop, Node},
    operators::{Arithmetic, Operator},
    subject::Header,
    value::{Type, Value},
};
use crate::{
    error::{Error, Reason, Result, clip, quote},
    panics::contain,
};

const MAX_BYTES: usize = 16 << 10;
const MAX_DEPTH: u16 = 64;
const MAX_PATTERNS: usize = 32;
const PATTERN_BYTES: usize = 2 << 20;
/// The library does not tell a pattern's size, so it counts as the first of these that holds it.
const PATTERN_SIZES: [usize; 4] = [16 << 10, 128 << 10, 512 << 10, PATTERN_BYTES];
/// The parser does not count chains such as `a ? b : c ? d : …` as nesting, and yet recurses on
/// them. This holds the longest, and only the pages that are touched take memory.
const PARSER_STACK: usize = 64 << 20;

pub fn compile(text: &str) -> Result<Filter> {
    if text.len() > MAX_BYTES {
        return Err(over_limit(format!("is longer than {MAX_BYTES} bytes")));
    }
    let work = || {
        let parser =
            PrattParser::new().max_recursion_depth(MAX_DEPTH).enable_ident_escape_syntax(true);
        let tree = parser.parse(text).map_err(syntax_error)?;
        let mut lowering = Lowering { text, ..Lowering::default() };
        let root = lowering.condition(&tree)?;
        let Lowering { pattern_bytes, body_uses, body_fields, .. } = lowering;
        let fields = match body_uses == body_fields.len() {
            true => Fields::Only(body_fields.into_iter().collect()),
            false => Fields::All,
        };
        Ok(Filter { root, fields, pattern_bytes })
    };
    thread::scope(|scope| {
        let parser =
            thread::Builder::new().stack_size(PARSER_STACK).spawn_scoped(scope, || contain(work));
        let parser =
            parser.map_err(|cause| Error::io(Reason::TooMany, "compile the filter", &cause))?;
        parser
            .join()
            .ok()
            .flatten()
            .unwrap_or_else(|| Err(Reason::Internal.because("cannot compile the filter")))
    })
}

fn over_limit(fault: String) -> Error {
    Reason::LimitExceeded.because(format!("the filter {fault}; simplify it or split it over rules"))
}

fn too_deep() -> Error {
    over_limit(format!("nests more than {MAX_DEPTH} deep"))
}

fn invalid(line: usize, column: usize, fault: &str) -> Error {
    let message = format!("the filter is wrong at line {line}, column {column}: {fault}");
    Reason::InvalidFilter.because(message).with("line", line).with("column", column)
}

fn syntax_error(errors: ParseErrors) -> Error {
    if errors.errors.iter().any(|error| error.msg.contains("recursion limit exceeded")) {
        return too_deep();
    }
    let first = errors.errors.iter().find(|error| error.pos.0 > 0).or(errors.errors.first());
    let ((line, column), fault) = first.map_or(((1, 1), ""), |error| (error.pos, &error.msg));
    let fault = clip(fault, 300).replace(char::is_control, " ");
    invalid(line.max(1) as usize, column.max(1) as usize, &fault)
}

/// The type of a node, where that does not depend on the message.
fn type_of(node: &Node) -> Option<Type> {
    Some(match node {
        Node::Constant(value) => value.kind(),
        Node::Header(header) => header.kind,
        Node::Body(_) | Node::Local(_) | Node::Binary(Operator::Index, _) => return None,
        Node::Headers | Node::Properties | Node::Map(_) => Type::Map,
        Node::Text => Type::String,
        Node::List(_) => Type::List,
        Node::Size(_) => Type::Int,
        Node::TypeOf(_) => Type::Kind,
        Node::Call(function, _) => function.result,
        Node::Conditional(parts) => {
            type_of(&parts[1]).filter(|&kind| Some(kind) == type_of(&parts[2]))?
        }
        Node::Binary(Operator::Arithmetic(_), operands) => {
            let mut known = operands.iter().filter_map(type_of);
            known.find(|kind| !matches!(kind, Type::Timestamp | Type::Duration))?
        }
        Node::Loop(each) if matches!(each.fold, Fold::Collect(_)) => Type::List,
        Node::Not(_) | Node::Logic(..) | Node::Binary(..) | Node::Matches(..) | Node::Loop(_) => {
            Type::Bool
        }
    })
}

fn describe(kind: Type) -> String {
    format!("{kind:?}").to_lowercase()
}

fn constants(nodes: &[Node]) -> Option<Vec<Value<'static>>> {
    let constant =
        |node: &Node| if let Node::Constant(value) = node { Some(value.clone()) } else { None };
    nodes.iter().map(constant).collect()
}

fn used_as(usage: BodyUse, node: Node) -> Node {
    if matches!(node, Node::Body(_)) { Node::Body(usage) } else { node }
}

fn literal(literal: &LiteralValue) -> Value<'static> {
    match literal {
        LiteralValue::Null => Value::Null,
        LiteralValue::Boolean(truth) => Value::Bool(*truth.inner()),
        LiteralValue::Int(n) => Value::Int(*n.inner()),
        LiteralValue::UInt(n) => Value::Uint(*n.inner()),
        LiteralValue::Double(n) => Value::Double(*n.inner()),
        LiteralValue::String(text) => Value::String(text.inner().to_owned().into()),
        LiteralValue::Bytes(bytes) => Value::Bytes(bytes.inner().to_vec().into()),
    }
}

fn arguments(tree: &IdedExpr) -> &[IdedExpr] {
    if let Expr::Call(call) = &tree.expr { &call.args } else { &[] }
}

#[derive(Default)]
struct Lowering<'a> {
    text: &'a str,
    locals: Vec<&'a str>,
    depth: u16,
    patterns: usize,
    pattern_bytes: usize,
    body_uses: usize,
    /// A name for each use that only selects that field, or tests for it.
    body_fields: Vec<String>,
}

impl<'a> Lowering<'a> {
    /// An error at the first mention of `name`, since the parser's tree has no positions.
    fn fault_at(&self, name: &str, fault: String) -> Error {
        let in_name = |c: char| c.is_alphanumeric() || "_\"'".contains(c);
        let mentions = self.text.match_indices(name).map(|(at, _)| at);
        let mut whole = mentions.filter(|&at| {
            !self.text[..at].ends_with(in_name)
                && !self.text[at + name.len()..].starts_with(in_name)
        });
        let before = &self.text[..whole.next().unwrap_or(0)];
        let column = before.chars().rev().take_while(|&c| c != '\n').count() + 1;
        invalid(before.matches('\n').count() + 1, column, &fault)
    }

    fn condition(&mut self, tree: &'a IdedExpr) -> Result<Node> {
        let node = self.lower(tree)?;
        match type_of(&node) {
            None | Some(Type::Bool) => Ok(node),
            Some(kind) => Err(Reason::InvalidFilter.because(format!(
                "the filter has a value of type {} where it needs true or false; compare it with something",
                describe(kind)
            ))),
        }
    }

    fn lower(&mut self, tree: &'a IdedExpr) -> Result<Node> {
        if self.depth == MAX_DEPTH {
            return Err(too_deep());
        }
        self.depth += 1;
        let node = match &tree.expr {
            Expr::Literal(value) => Node::Constant(literal(value)),
            Expr::Ident(name) => self.variable(name)?,
            Expr::Select(select) => {
                let whole = self.lower(&select.operand)?;
                let field = Node::Constant(Value::String(select.field.clone().into()));
                if select.test {
                    self.binary(Operator::In, field, whole)?
                } else {
                    self.binary(Operator::Index, whole, field)?
                }
            }
            Expr::List(list) => {
                let items = self.lower_all(&list.elements)?;
                let constant = constants(&items).map(|items| Value::List(Arc::new(items)));
                constant.map_or(Node::List(items), Node::Constant)
            }
            Expr::Map(map) => self.map(map)?,
            Expr::Call(call) => self.call(call)?,
            Expr::Comprehension(each) => self.comprehension(each)?,
            Expr::Struct(_) | Expr::Unspecified => return Err(unsupported()),
        };
        self.depth -= 1;
        Ok(node)
    }

    fn lower_all(&mut self, trees: impl IntoIterator<Item = &'a IdedExpr>) -> Result<Vec<Node>> {
        trees.into_iter().map(|tree| self.lower(tree)).collect()
    }

    fn variable(&mut self, name: &str) -> Result<Node> {
        if let Some(depth) = self.locals.iter().rposition(|local| *local == name) {
            return Ok(Node::Local(depth));
        }
        let node = match name {
            "body" => {
                self.body_uses += 1;
                Some(Node::Body(BodyUse::Whole))
            }
            "text" => Some(Node::Text),
            "properties" => Some(Node::Properties),
            "headers" => Some(Node::Headers),
            _ => Header::named(name).map(Node::Header),
        };
        node.or(Type::named(name).map(|kind| Node::Constant(Value::Type(kind)))).ok_or_else(|| {
            let known = format!("properties, body, text, headers, {}", Header::names());
            self.fault_at(name, format!("there is no variable {}; use {known}", quote(name)))
        })
    }

    fn map(&mut self, map: &'a MapExpr) -> Result<Node> {
        let mut entries = Vec::new();
        for entry in &map.entries {
            let EntryExpr::MapEntry(entry) = &entry.expr else { return Err(unsupported()) };
            entries.push([self.lower(&entry.key)?, self.lower(&entry.value)?]);
        }
        Ok(Node::Map(entries))
    }

    fn call(&mut self, call: &'a CallExpr) -> Result<Node> {
        let (name, is_method) = (call.func_name.as_str(), call.target.is_some());
        let operands: Vec<_> = call.target.as_deref().into_iter().chain(&call.args).collect();
        Ok(match (name, &operands[..]) {
            (names::LOGICAL_NOT, [operand]) => Node::Not(self.condition(operand)?.into()),
            (names::LOGICAL_AND | names::LOGICAL_OR, [left, right]) => {
                let operands = [self.condition(left)?, self.condition(right)?];
                Node::Logic(name == names::LOGICAL_OR, operands.into())
            }
            (names::CONDITIONAL, [condition, then, otherwise]) => Node::Conditional(
                [self.condition(condition)?, self.lower(then)?, self.lower(otherwise)?].into(),
            ),
            (names::NEGATE, [operand]) => {
                let operands = [Node::Constant(Value::Int(-1)), self.lower(operand)?];
                Node::Binary(Operator::Arithmetic(Arithmetic::Multiply), operands.into())
            }
            ("size", [operand]) => Node::Size(self.lower(operand)?.into()),
            ("type", [operand]) if !is_method => Node::TypeOf(self.lower(operand)?.into()),
            ("dyn", [operand]) if !is_method => self.lower(operand)?,
            _ => match (Operator::named(name, is_method), &operands[..]) {
                (Some(operator), [left, right]) => {
                    let (left, right) = (self.lower(left)?, self.lower(right)?);
                    self.binary(operator, left, right)?
                }
                _ => self.function(name, is_method, operands)?,
            },
        })
    }

    fn function(
        &mut self,
        name: &str,
        is_method: bool,
        operands: Vec<&'a IdedExpr>,
    ) -> Result<Node> {
        let function = Function::find(name, is_method, operands.len()).ok_or_else(|| {
            let count = operands.len() - usize::from(is_method);
            let form = if is_method { "method" } else { "function" };
            self.fault_at(name, format!("there is no {form} {} of {count} arguments", quote(name)))
        })?;
        let mut arguments = self.lower_all(operands)?;
        if let Some(values) = constants(&arguments) {
            let fault = |_| self.fault_at(name, format!("{name} cannot take these arguments"));
            return function.call(&values).map(Node::Constant).map_err(fault);
        }
        if let Some(Node::Body(usage)) = arguments.first_mut()
            && function.result == Type::String
        {
            *usage = BodyUse::Text;
        }
        Ok(Node::Call(function, arguments))
    }

    fn binary(&mut self, operator: Operator, mut left: Node, mut right: Node) -> Result<Node> {
        if let (Operator::Index, Node::Body(_), Node::Constant(Value::String(name)))
        | (Operator::In, Node::Constant(Value::String(name)), Node::Body(_)) =
            (operator, &left, &right)
        {
            self.body_fields.push(name.to_string());
        }
        match (operator, &left, &right) {
            (Operator::Index, Node::Headers, Node::Constant(Value::String(name))) => {
                return self.header(name).map(Node::Header);
            }
            (Operator::In, Node::Constant(Value::String(name)), Node::Headers) => {
                self.header(name)?;
            }
            (Operator::Matches, _, Node::Constant(Value::String(pattern))) => {
                let regex = self.pattern(pattern)?;
                return Ok(Node::Matches(used_as(BodyUse::Text, left).into(), regex));
            }
            (Operator::Index, ..) => left = container(left)?,
            (Operator::In, ..) => right = container(right)?,
            (Operator::Search(_) | Operator::Matches, ..) => {
                check_alike(type_of(&left), Some(Type::String))?;
                check_alike(type_of(&right), Some(Type::String))?;
                left = used_as(BodyUse::Text, left);
            }
            (Operator::Equals(_) | Operator::Order(_), ..) => {
                check_alike(type_of(&left), type_of(&right))?;
            }
            (Operator::Arithmetic(_), ..) => {}
        }
        Ok(Node::Binary(operator, [left, right].into()))
    }

    fn header(&self, name: &str) -> Result<Header> {
        Header::named(name).ok_or_else(|| {
            let known = Header::names();
            self.fault_at(
                name,
                format!("there is no header {}; use properties, or {known}", quote(name)),
            )
        })
    }

    fn pattern(&mut self, pattern: &str) -> Result<regex::Regex> {
        self.patterns += 1;
        if self.patterns > MAX_PATTERNS {
            return Err(over_limit(format!("has more than {MAX_PATTERNS} regular expressions")));
        }
        let mut compiled = Err(regex::Error::CompiledTooBig(0));
        for size in PATTERN_SIZES {
            compiled = library::regex(pattern, size);
            if !matches!(compiled, Err(regex::Error::CompiledTooBig(_))) {
                self.pattern_bytes += size;
                break;
            }
        }
        compiled.map_err(|cause| {
            if matches!(cause, regex::Error::CompiledTooBig(_)) {
                return over_limit(format!(
                    "has a regular expression that takes over {PATTERN_BYTES} bytes"
                ));
            }
            let cause = cause.to_string();
            let cause = cause.lines().last().unwrap_or_default();
            self.fault_at(
                "matches",
                format!("{} is no regular expression ({cause})", quote(pattern)),
            )
        })
    }

    /// Recognises each of the standard macros by what it expands to.
    fn comprehension(&mut self, each: &'a ComprehensionExpr) -> Result<Node> {
        let range = self.lower(&each.iter_range)?;
        let range = container(range)?;
        self.locals.push(&each.iter_var);
        let (condition, fold) = match (&each.accu_init.expr, arguments(&each.loop_step)) {
            (Expr::Literal(LiteralValue::Boolean(start)), [_, condition]) => {
                (self.condition(condition)?, Fold::Logic(!*start.inner()))
            }
            (Expr::Literal(LiteralValue::Int(_)), [condition, _, _]) => {
                (self.condition(condition)?, Fold::ExactlyOne)
            }
            (Expr::List(_), [condition, append, _]) => {
                (self.condition(condition)?, self.collect(append)?)
            }
            _ => (Node::Constant(Value::Bool(true)), self.collect(&each.loop_step)?),
        };
        self.locals.pop();
        Ok(Node::Loop(Loop { range, condition, fold }.into()))
    }

    /// `append` is `results + [result]`.
    fn collect(&mut self, append: &'a IdedExpr) -> Result<Fold> {
        match arguments(append) {
            [_, IdedExpr { expr: Expr::List(list), .. }] if list.elements.len() == 1 => {
                self.lower(&list.elements[0]).map(Fold::Collect)
            }
            _ => {
                Err(Reason::InvalidFilter.because("the filter uses a macro that is not supported"))
            }
        }
    }
}

fn check_alike(left: Option<Type>, right: Option<Type>) -> Result<()> {
    match left.zip(right) {
        Some((left, right)) if !left.is_like(right) => Err(Reason::InvalidFilter.because(format!(
            "the filter compares types {} and {}, which never match; convert one of them",
            describe(left),
            describe(right)
        ))),
        _ => Ok(()),
    }
}

fn unsupported() -> Error {
    Reason::InvalidFilter.because("a filter cannot build protobuf messages; use a map")
}

fn container(node: Node) -> Result<Node> {
    match type_of(&node) {
        None | Some(Type::List | Type::Map) => Ok(used_as(BodyUse::Structure, node)),
        Some(kind) => Err(Reason::InvalidFilter.because(format!(
            "the filter looks into a value of type {}, but only lists and maps have members",
            describe(kind)
        ))),
    }
}
