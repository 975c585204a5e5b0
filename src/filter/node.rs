//! A checked filter.

use regex::Regex;

use super::{library::Function, operators::Operator, subject::Header, value::Value};

#[derive(Debug)]
pub enum Node {
    Constant(Value<'static>),
    Header(Header),
    Headers,
    Properties,
    Body(BodyUse),
    Text,
    /// The variable of an enclosing loop, counted from the outermost.
    Local(usize),
    List(Vec<Node>),
    Map(Vec<[Node; 2]>),
    Not(Box<Node>),
    /// `||` when the value that decides it is true, and `&&` when that is false.
    Logic(bool, Box<[Node; 2]>),
    Conditional(Box<[Node; 3]>),
    Binary(Operator, Box<[Node; 2]>),
    Size(Box<Node>),
    TypeOf(Box<Node>),
    Matches(Box<Node>, Regex),
    Call(Function, Vec<Node>),
    Loop(Box<Loop>),
}

/// What the filter does with `body` at one place.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BodyUse {
    /// Selects from it, or goes through it.
    Structure,
    /// Calls a string function on it.
    Text,
    Whole,
}

#[derive(Debug)]
pub struct Loop {
    pub range: Node,
    pub condition: Node,
    pub fold: Fold,
}

#[derive(Debug)]
pub enum Fold {
    /// `exists` when the value that decides it is true, and `all` when that is false.
    Logic(bool),
    ExactlyOne,
    /// `map` and `filter`: this, for each item that meets the condition.
    Collect(Node),
}
