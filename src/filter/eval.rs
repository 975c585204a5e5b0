//! Evaluates a checked filter on one message.

use std::sync::Arc;

use super::{
    node::{Fold, Loop, Node},
    subject::Subject,
    value::{Budget, Outcome, Stop, Value},
};

/// What a call into the library costs besides its text.
const CALL_STEPS: usize = 16;

pub struct Evaluation<'a, 'm> {
    subject: &'a Subject<'m>,
    locals: Vec<Value<'a>>,
    budget: Budget,
}

/// CEL's `&&` and `||`: an operand with the deciding value wins over any that has none.
struct Verdict<'a> {
    deciding: bool,
    failure: Option<Stop<'a>>,
}

impl<'a> Verdict<'a> {
    fn is_decided_by(&mut self, operand: Outcome<'a, bool>) -> Outcome<'a, bool> {
        match operand {
            Ok(truth) => return Ok(truth == self.deciding),
            Err(Stop::Exhausted) => return Err(Stop::Exhausted),
            Err(stop) => self.failure = self.failure.max(Some(stop)),
        }
        Ok(false)
    }

    fn undecided(self) -> Outcome<'a> {
        self.failure.map_or(Ok(Value::Bool(!self.deciding)), Err)
    }
}

impl<'a, 'm> Evaluation<'a, 'm> {
    pub fn new(subject: &'a Subject<'m>) -> Self {
        Self { subject, locals: Vec::new(), budget: Budget::default() }
    }

    pub fn truth(&mut self, node: &'a Node) -> Outcome<'a, bool> {
        if let Value::Bool(truth) = self.value(node)? { Ok(truth) } else { Err(Stop::Undefined) }
    }

    fn value(&mut self, node: &'a Node) -> Outcome<'a> {
        self.budget.spend(1)?;
        match node {
            Node::Constant(value) => Ok(value.borrowed()),
            Node::Header(header) => self.subject.header(header).ok_or(Stop::Undefined),
            Node::Headers => {
                self.budget.allocate(32 * size_of::<Value>())?;
                Ok(self.subject.headers())
            }
            Node::Properties => Ok(Value::Properties(self.subject.message)),
            Node::Body(usage) => self.subject.body(*usage),
            Node::Text => self.subject.text().map(Value::from),
            Node::Local(depth) => self.locals[*depth].copy(&mut self.budget),
            Node::List(items) => Ok(Value::List(Arc::new(self.values(items)?))),
            Node::Map(entries) => self.map(entries),
            Node::Not(operand) => Ok(Value::Bool(!self.truth(operand)?)),
            Node::Logic(deciding, operands) => self.logic(*deciding, operands),
            Node::Conditional(parts) => {
                let [condition, then, otherwise] = &**parts;
                let chosen = if self.truth(condition)? { then } else { otherwise };
                self.value(chosen)
            }
            Node::Binary(operator, operands) => {
                let (left, right) = (self.value(&operands[0])?, self.value(&operands[1])?);
                operator.apply(&left, &right, &mut self.budget)
            }
            Node::Size(operand) => Ok(Value::Int(self.scanned(operand)?.size()? as i64)),
            Node::TypeOf(operand) => Ok(Value::Type(self.value(operand)?.kind())),
            Node::Matches(text, regex) => {
                Ok(Value::Bool(regex.is_match(self.scanned(text)?.text()?)))
            }
            Node::Call(function, arguments) => {
                let arguments = self.values(arguments)?;
                self.budget.spend(CALL_STEPS)?;
                self.budget.allocate(arguments.iter().map(Value::byte_length).sum())?;
                function.call(&arguments)
            }
            Node::Loop(each) => self.fold(each),
        }
    }

    /// A value whose text is about to be read through.
    fn scanned(&mut self, node: &'a Node) -> Outcome<'a> {
        let value = self.value(node)?;
        self.budget.scan(value.byte_length())?;
        Ok(value)
    }

    fn values(&mut self, nodes: &'a [Node]) -> Outcome<'a, Vec<Value<'a>>> {
        self.budget.allocate((nodes.len() + 1) * size_of::<Value>())?;
        let mut values = Vec::with_capacity(nodes.len());
        for node in nodes {
            values.push(self.value(node)?);
        }
        Ok(values)
    }

    fn map(&mut self, entries: &'a [[Node; 2]]) -> Outcome<'a> {
        let values = self.values(entries.as_flattened())?;
        Ok(Value::Map(Arc::new(values.as_chunks().0.to_vec())))
    }

    fn logic(&mut self, deciding: bool, operands: &'a [Node; 2]) -> Outcome<'a> {
        let mut verdict = Verdict { deciding, failure: None };
        for operand in operands {
            if verdict.is_decided_by(self.truth(operand))? {
                return Ok(Value::Bool(deciding));
            }
        }
        verdict.undecided()
    }

    /// Runs `body` with `item` as the innermost loop's variable.
    fn with<T>(
        &mut self,
        item: Value<'a>,
        body: impl FnOnce(&mut Self) -> Outcome<'a, T>,
    ) -> Outcome<'a, T> {
        self.budget.scan(item.byte_length())?;
        self.locals.push(item);
        let outcome = body(self);
        self.locals.pop();
        outcome
    }

    fn fold(&mut self, each: &'a Loop) -> Outcome<'a> {
        let range = self.value(&each.range)?;
        let meets = |this: &mut Self| this.truth(&each.condition);
        match &each.fold {
            &Fold::Logic(deciding) => {
                let mut verdict = Verdict { deciding, failure: None };
                for item in range.items()? {
                    if verdict.is_decided_by(self.with(item, meets))? {
                        return Ok(Value::Bool(deciding));
                    }
                }
                verdict.undecided()
            }
            Fold::ExactlyOne => {
                let mut count = 0;
                for item in range.items()? {
                    count += usize::from(self.with(item, meets)?);
                }
                Ok(Value::Bool(count == 1))
            }
            Fold::Collect(result) => {
                let mut results = Vec::new();
                for item in range.items()? {
                    let chosen =
                        |this: &mut Self| meets(this)?.then(|| this.value(result)).transpose();
                    if let Some(value) = self.with(item, chosen)? {
                        self.budget.allocate(size_of::<Value>())?;
                        results.push(value);
                    }
                }
                results.shrink_to_fit();
                Ok(Value::List(Arc::new(results)))
            }
        }
    }
}
